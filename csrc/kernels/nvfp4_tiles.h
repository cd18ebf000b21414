// NVFP4 activations by NVFP4 expert weights, in tiles of rows that each name their expert:
//
//   out[r, :] = bf16(alpha[e] * input[r, :] * weight[e]^T),   e = tile_expert[r / tile_rows]
#pragma once

#include "common/math.h"
#include "common/registry.h"

namespace gmg {

struct TileProblem {
  const uint8_t *input, *weight, *input_scale, *weight_scale;
  const float* alpha;
  const int32_t* tile_expert;
  uint16_t* out;
  int tiles, tile_rows, n, k, experts;
  int64_t weight_stride, weight_scale_stride;  // bytes between experts
  bool zero_skipped;
};

struct TileKernel : Kernel {
  int splits;  // blocks, in a cluster, that share K
  void (*add)(const TileKernel&, const TileProblem&, Plan&);

  // Microseconds, fitted to an H100, without what all kernels share: the launch and memory's time.
  double cost(const TileProblem& p, const GpuSpec& gpu) const {
    if (tokens != p.tile_rows) return kUnsupported;
    const int consumers = weight_rows / 64, stages = ceil_div(ceil_div(p.k, 256), splits);
    const double stage = tokens == 64 ? 0.42 + 0.31 * consumers : 0.22 + 0.215 * consumers;
    const int64_t blocks = int64_t{p.tiles} * ceil_div(p.n, weight_rows) * splits;
    // A cluster lies within one group of 16 or 18 SMs, so large clusters leave SMs unused.
    const int usable_sms = splits > 2 ? ceil_div(3 * gpu.sms, 4) : gpu.sms;
    return ceil_div(blocks, usable_sms) * (stages * stage + (splits > 1 ? 0.85 : 0.2 * consumers));
  }
};

}  // namespace gmg
