// The shared memory of the expert GEMM, for the planner and the kernel.
//
// A stage is eight slices of 32 weight rows by 64 bytes, one for each warp. They lie `tile_rows` /
// 32 down by the rest across, so a tile of fewer rows takes more of K at a time.
#pragma once

#include <algorithm>

#include "core/gpu.h"
#include "core/math.h"
#include "core/weights.h"

namespace gmg::expert_stage {

inline constexpr int kWarps = 8, kThreads = 32 * kWarps;
inline constexpr int kSliceRows = 32, kSliceBytes = 64;
inline constexpr int kLeastStages = 3, kMostStages = 6;

// Columns of slices are 64 bytes apart in the banks, so that a line's copy does not conflict.
inline constexpr int kWeightBytes = kWarps * (kSliceRows * kSliceBytes + 64);
// The kernel's static shared memory, and what the system takes for each block.
inline constexpr int kOverheadBytes = 2048;

constexpr int slice_k(WeightFormat format) { return kSliceBytes * 8 / bits_of(format); }

GMG_HOST_DEVICE constexpr int slices_across(int tile_rows) {
  return kWarps * kSliceRows / tile_rows;
}

// Scale bytes come in aligned words, with one to spare in each row for rows that start unaligned.
GMG_HOST_DEVICE constexpr int scale_bytes(WeightFormat format, int tile_rows) {
  if (format == WeightFormat::kFp8) return 4 * kThreads;
  if (values_per_scale(format) == 0) return 0;
  return kThreads * (slice_k(format) / values_per_scale(format)) + 4 * tile_rows;
}

// x lies as [slice across][token]. Loads cover multiples of 8 tokens, so the last slice is padded:
// what follows it may be in the middle of a refill.
GMG_HOST_DEVICE constexpr int x_bytes(WeightFormat format, int across, int tokens) {
  return (across * tokens + (-tokens & 7)) * slice_k(format) * 2;
}

// The warps' sums meet as [slice across][token][row]. The padding avoids bank conflicts.
GMG_HOST_DEVICE constexpr int sums_pitch(int tile_rows) { return tile_rows + 4; }
GMG_HOST_DEVICE constexpr int sums_bytes(int tile_rows, int across, int tokens) {
  return across * tokens * sums_pitch(tile_rows) * 4;
}

// A stage holds weights, scales and x, and at the end of a tile the warps' sums.
GMG_HOST_DEVICE constexpr int bytes(WeightFormat format, int tile_rows, int across, int tokens) {
  const int operands =
      kWeightBytes + scale_bytes(format, tile_rows) + x_bytes(format, across, tokens);
  const int sums = sums_bytes(tile_rows, across, tokens);
  return round_up(operands > sums ? operands : sums, 128);
}

// What a block may have of an H100's shared memory when two share an SM, and of any GPU's.
inline constexpr int kHopperBudget = (228 << 10) / 2 - kOverheadBytes,
                     kBudget = kPortableSharedBytes + 1024 - kOverheadBytes;

// Decoding is bound by latency, so its kernels for the fewest rows are made small enough for three
// blocks. Their fullest groups may then get only two stages.
constexpr int blocks_on_sm(WeightFormat format, int tokens) {
  return bits_of(format) < 16 && tokens <= 8 ? 3 : 2;
}
inline constexpr int kSmallBudget = (228 << 10) / 3 - kOverheadBytes;

// So may FP4's others, since cutting a group in two means decoding its weights twice.
constexpr bool fits(WeightFormat format, int tile_rows, int tokens) {
  const int stages = bits_of(format) == 4 ? 2 : kLeastStages;
  return stages * bytes(format, tile_rows, slices_across(tile_rows), tokens) <= kBudget;
}

// The persistent kernel's memory is a header, the ring, and a place of their own for the sums.
namespace persistent {

inline constexpr int kWeightBytes = kWarps * kSliceRows * kSliceBytes;
inline constexpr int kHeaderBytes = 8192, kMostStages = 6;
inline constexpr int kMostXBytes = 16 << 10;
// What a block can route for itself.
inline constexpr int kMostRoutedTokens = kWarps, kMostRoutedSlots = 64;

constexpr int most_tokens(WeightFormat format, int tile_rows) {
  return std::min(32, kMostXBytes / (slices_across(tile_rows) * slice_k(format) * 2));
}

}  // namespace persistent
}  // namespace gmg::expert_stage
