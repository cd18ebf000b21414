// NVFP4 activations by NVFP4 expert weights, in tiles of rows that each name their expert:
//
//   out[r, :] = bf16(alpha[e] * input[r, :] * weight[e]^T),   e = tile_expert[r / tile_rows]
#pragma once

#include <cstdint>
#include <string>

#include "common/gpu_spec.h"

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

struct TileKernel {
  std::string name;
  int tokens, weight_rows;  // what one block multiplies at a time
  int splits;               // blocks, in a cluster, that share K
  void (*launch)(const TileProblem&, const Stream&);
  Arch arch = Arch::kSm90;
};

}  // namespace gmg
