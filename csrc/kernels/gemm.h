// GEMM over groups of any size:
//
//   out[row, n] = x_scale[row] * w_scale[g, n] * sum over k of x[row, k] * w[g, n, k] + bias[g, n]
//
// All of grouped_mm's forms, and moe_group_gemm, are this with different strides.
#pragma once

#include <algorithm>
#include <string>

#include "common/array.h"
#include "common/gpu_spec.h"
#include "common/weights.h"

namespace gmg {

// Matrices [rows, k], or one that all groups share. Strides are in bytes, and an axis of one
// element has the stride 0.
struct Operand {
  const uint8_t* data;
  int64_t group_stride, row_stride, k_stride;
  bool k_major;  // k is the contiguous axis, and not the rows

  GMG_HOST_DEVICE int64_t line_stride() const { return k_major ? row_stride : k_stride; }
  bool has_aligned_lines() const {
    return (reinterpret_cast<uintptr_t>(data) | group_stride | line_stride()) % 16 == 0;
  }
};

// FP32 scales, absent where `data` is null. Strides are in elements.
struct Scales {
  const float* data;
  int64_t group_stride, row_stride, k_stride;
};

// What the groups divide among them.
enum class Split : int {
  kNone,    // each has its own x
  kPadded,  // likewise, but only its first rows count, and the others give zeros
  kRows,    // the rows of x; those past the last group give zeros
  kK,       // k; each has a result of its own
};

struct GemmProblem {
  int groups, rows, n, k;
  Split split;
  Array sizes;      // [groups], unless kNone
  bool cumulative;  // they are ends, and not counts
  // For a layer's sorted rows.
  const int* first_row;  // where the first group starts, or null for 0
  bool leaves_rest;      // rows outside the groups stay as they are
  bool pdl;              // see kernels/shared/device/launch.cuh

  DType dtype;  // of x, and of w unless `packed` has it
  Operand x, w;
  Weights packed;  // moe_group_gemm's quantised weights under 16-bit x; else its format is kDense

  // x's scales, and the result, have a row for each row of each group in turn.
  Scales x_scale, w_scale;
  Divisor rows_per_scale;     // the rows of w that share one
  Scales x_blocks, w_blocks;  // for each 128 of k; in w, for 128 rows
  bool promotes;              // sums move to FP32 after each stage
  Array bias;

  Array out;
  int64_t out_row_stride, out_n_stride;  // elements

  GMG_HOST_DEVICE int64_t out_rows() const {
    return int64_t{rows} * (split == Split::kRows ? 1 : groups);
  }
  // However the groups' sizes turn out.
  int64_t max_row_tiles(int tile_rows) const {
    return split == Split::kRows ? rows / tile_rows + std::min(groups, rows) + 1
                                 : int64_t{groups} * (rows / tile_rows + 2);
  }
};

// How a stage gets its operands.
enum class GemmSource : int {
  kTma,
  kElements,     // one by one, for any alignment
  kDequantized,  // x by TMA; w from `packed`, in registers
};

constexpr const char* source_name(GemmSource source, WeightFormat format) {
  if (source != GemmSource::kDequantized) return source == GemmSource::kTma ? "tma" : "elements";
  return format == WeightFormat::kFp8 ? "fp8" : format == WeightFormat::kNvfp4 ? "nvfp4" : "mxfp4";
}

// How the consumer warpgroups divide the work.
enum class Consumers : int {
  kCooperative,  // each takes half of a tile's columns
  kPingPong,     // they take whole tiles in turn
  kUnswapped,    // each takes 64 rows as wgmma's A; only for block scales and a plain 16-bit result
};

struct GemmSchedule;

struct GemmKernel {
  std::string name;
  DType dtype;
  GemmSource source;
  WeightFormat format;  // of `packed`
  bool promotes;
  Consumers consumers;
  int weight_rows, tokens, step;  // a tile has up to `tokens` rows of x, in multiples of `step`
  int fixed_bytes;                // of shared memory, beside the pipeline
  void (*launch)(const GemmProblem&, const GemmSchedule&, const Stream&);
  Arch arch = Arch::kSm90;
};

inline constexpr int kGemmStageK = 128;  // bytes
inline constexpr int kGemmMaxStages = 8, kGemmSharedBytes = 227 << 10;
inline constexpr int kMaxClusterGroups = 96;

struct GemmSchedule {
  int tokens;              // the most that a tile has
  int cluster;             // blocks that share a tile of x, and take adjacent tiles of w
  bool shares_w;           // or they share a tile of w, and split the rows
  int clusters, n_blocks;  // in the grid; along n
  // Where tiles are dealt by their cost, the clusters that take adjacent ones together; else 0.
  int cluster_group;
  int stages, stage_bytes;
  bool streams_w;     // L2 should give it up first
  bool loads_scales;  // FP4's suit TMA
  bool stores_boxes;  // the result suits TMA
};

}  // namespace gmg
