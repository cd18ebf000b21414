// The shared memory of the skinny GEMM, for the planner and the kernel.
//
// A stage is eight warp tiles of 32 weight rows by 64 bytes, one for each warp. They lie
// `tile_rows` / 32 down by the rest across, so a tile of fewer rows takes more of K at a time.
#pragma once

#include <algorithm>

#include "common/gpu_spec.h"
#include "common/math.h"
#include "common/quant_spec.h"

namespace gmg::skinny_stage {

inline constexpr int kWarps = 8, kThreads = 32 * kWarps;
inline constexpr int kWarpTileRows = 32, kWarpTileBytes = 64;
inline constexpr int kMinStages = 3, kMaxStages = 6;

// Columns of warp tiles are 64 bytes apart in the banks, so that a line's copy does not conflict.
inline constexpr int kWeightBytes = kWarps * (kWarpTileRows * kWarpTileBytes + 64);
// The kernel's static shared memory, and what the system takes for each block.
inline constexpr int kOverheadBytes = 2048;

constexpr int warp_tile_k(int bits) { return kWarpTileBytes * 8 / bits; }

GMG_HOST_DEVICE constexpr int warps_across(int tile_rows) {
  return kWarps * kWarpTileRows / tile_rows;
}

// Scale bytes come in aligned words, with one to spare in each row for rows that start unaligned.
// Float scales take at most eight bytes a group.
GMG_HOST_DEVICE constexpr int scale_bytes(const QuantSpec& spec, int tile_rows) {
  if (spec.has_block_scales()) return 4 * kThreads;
  if (spec.group_k() == 0) return 0;
  return kThreads * (warp_tile_k(spec.bits) / spec.group_k()) * (spec.has_float_scales() ? 8 : 1) +
         4 * tile_rows;
}

// x lies as [warp tile across][token]. Loads cover multiples of 8 tokens, so the last warp tile is
// padded: what follows it may be in the middle of a refill.
GMG_HOST_DEVICE constexpr int x_bytes(const QuantSpec& spec, int across, int tokens) {
  return (across * tokens + (-tokens & 7)) * warp_tile_k(spec.bits) * 2;
}

// The warps' sums meet as [warp tile across][token][row]. The padding avoids bank conflicts.
GMG_HOST_DEVICE constexpr int sums_pitch(int tile_rows) { return tile_rows + 4; }
GMG_HOST_DEVICE constexpr int sums_bytes(int tile_rows, int across, int tokens) {
  return across * tokens * sums_pitch(tile_rows) * 4;
}

// A stage holds weights, scales and x, and at the end of a tile the warps' sums.
GMG_HOST_DEVICE constexpr int bytes(const QuantSpec& spec, int x_start, int tile_rows, int across,
                                    int tokens) {
  const int operands = x_start + x_bytes(spec, across, tokens);
  const int sums = sums_bytes(tile_rows, across, tokens);
  return round_up(operands > sums ? operands : sums, 128);
}

// What a block may have of an H100's shared memory when two share an SM, and of any GPU's.
inline constexpr int kHopperBudget = (228 << 10) / 2 - kOverheadBytes,
                     kBudget = kPortableSharedBytes + 1024 - kOverheadBytes;

// Dequantising is bound by latency, so its kernels for the fewest rows are made small enough for
// three blocks. Their fullest groups may then get only two stages.
constexpr int blocks_on_sm(const QuantSpec& spec, int tokens) {
  return spec.bits < 16 && tokens <= 8 ? 3 : 2;
}
inline constexpr int kSmallBudget = (228 << 10) / 3 - kOverheadBytes;

// So may FP4's others, since cutting a group in two means dequantising its weights twice.
constexpr bool fits(const QuantSpec& spec, int tile_rows, int tokens) {
  const int stages = spec.bits == 4 ? 2 : kMinStages;
  return stages * bytes(spec, kWeightBytes + scale_bytes(spec, tile_rows), tile_rows,
                        warps_across(tile_rows), tokens) <=
         kBudget;
}

// The persistent kernel's memory is a header, the pipeline, and a place of their own for the sums.
namespace persistent {

inline constexpr int kWeightBytes = kWarps * kWarpTileRows * kWarpTileBytes;
// TMA starts at multiples of 16 bytes. So it loads rows that lie at odd multiples of 8 as halves of
// rows twice as long, in lines with room for that offset. The even rows' lines come first.
inline constexpr int kRaggedLineBytes = 144;
inline constexpr int kHeaderBytes = 8192, kMaxStages = 6;
inline constexpr int kMaxXBytes = 16 << 10;
// What a block can route for itself.
inline constexpr int kMaxRoutedTokens = kWarps, kMaxRoutedSlots = 64;

constexpr int max_tokens(const QuantSpec& spec, int tile_rows) {
  return std::min(32, kMaxXBytes / (warps_across(tile_rows) * warp_tile_k(spec.bits) * 2));
}

}  // namespace persistent
}  // namespace gmg::skinny_stage
