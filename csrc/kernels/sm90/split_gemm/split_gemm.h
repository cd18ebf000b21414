// The GEMM of one group whose tiles are too few for the SMs, so that clusters of blocks split k.
#pragma once

#include "kernels/gemm.h"

namespace gmg::sm90 {

inline constexpr int kSplitStageK = 64, kSplitStages = 6, kMaxSplits = 8;

// out = x * w^T, in square tiles. The order of the sums depends on `splits` alone.
struct SplitGemm {
  Operand x, w;
  DType dtype;
  Array out;
  int64_t out_stride;  // elements
  int splits;
};

// As many as the SMs have room for. A cluster lies within one group of SMs, so those of more than
// two blocks leave some unused.
inline int splits_for(int64_t tiles, int k, const GpuSpec& gpu) {
  const int room = std::max(std::min<int64_t>(gpu.sms / tiles, 2), gpu.sms * 3 / 4 / tiles);
  return std::clamp(std::min(room, k / (4 * kSplitStageK)), 1, kMaxSplits);
}

// The kernel's `tokens` are the tile's side: 64 or 128.
void add_split_gemm(const Kernel& kernel, const SplitGemm& problem, Plan& plan);

}  // namespace gmg::sm90
