// The NVFP4 tile GEMM.
#pragma once

#include "kernels/nvfp4_tiles.h"

namespace gmg {

TileProblem validate_tiles(const Tensor& input, const Tensor& weight, const Tensor& input_scale,
                           const Tensor& weight_scale, const Tensor& alpha,
                           const Tensor& tile_expert, int64_t tile_rows, int64_t input_scale_stride,
                           std::optional<int64_t> weight_stride,
                           std::optional<int64_t> weight_scale_stride, const Tensor& out,
                           bool zero_skipped);

inline void plan_tiles(const TileProblem& p, Plan& plan) {
  if (p.tiles == 0 || p.n == 0) return;
  const TileKernel& kernel =
      found(cheapest<TileKernel>(plan, [&](const TileKernel& k) { return k.cost(p, plan.gpu); }));
  kernel.add(kernel, p, plan);
}

}  // namespace gmg
