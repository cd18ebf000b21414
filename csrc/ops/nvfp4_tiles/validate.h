// Validation and kernel choice for the NVFP4 tile GEMM.
#pragma once

#include <optional>

#include "common/tensor.h"
#include "kernels/nvfp4_tiles.h"

namespace gmg {

TileProblem validate_tiles(const Tensor& input, const Tensor& weight, const Tensor& input_scale,
                           const Tensor& weight_scale, const Tensor& alpha,
                           const Tensor& tile_expert, int64_t tile_rows, int64_t input_scale_stride,
                           std::optional<int64_t> weight_stride,
                           std::optional<int64_t> weight_scale_stride, const Tensor& out,
                           bool zero_skipped);

// Reads only the problem's sizes.
const TileKernel& select_tile_kernel(const TileProblem& problem, const GpuSpec& gpu);

void run_tiles(const TileProblem& problem, const Stream& stream);

}  // namespace gmg
