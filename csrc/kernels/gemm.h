// GEMM over groups of any size:
//
//   z[row, n] = sum over k of x[row, k] * w[g, n, k], with both operands' scales
//   out[row, :] = activation(row_weight[row] * z[row, :] + bias[g])
//
// All of grouped_mm's forms, moe_group_gemm and a layer's GEMMs for many tokens are this with
// different strides. Where the groups split k, the result is a weight's gradient.
#pragma once

#include "common/array.h"
#include "common/operand.h"
#include "common/registry.h"
#include "kernels/activation.h"

namespace gmg {

// What the groups divide among them.
enum class Split : int {
  kNone,    // each has its own x
  kPadded,  // likewise, but only its first rows count, and the others give zeros
  kRows,    // the rows of x; those past the last group give zeros
  kK,       // k; each has a result of its own
};

// Lets a GEMM start on each group as soon as the previous one has stored that group, and a third
// kernel on each stripe of the second one's columns.
struct Dependency {
  // Places among the counters. Each kind has lines of its own, since some are polled.
  static constexpr int kNextTile = 0;  // of the second GEMM
  static constexpr int kStripes = 32;  // each stripe's stored rows, summed over its tiles along n
  static constexpr int kGroups = 64;   // likewise each group's, of the first GEMM
  static constexpr int kMaxStripes = kGroups - kStripes, kMaxGroups = 32 * 32;

  int* counters = nullptr;  // they start at zero
  // For the second GEMM: how many tiles the first has along n, and how many a stripe has, if any.
  int awaited_tiles = 0, stripe_tiles = 0;
};

// The second GEMM of a `Dependency` may cut k into 2^log parts, which makes its tiles shorter. Each
// part has a result of its own, `rows` rows after the one before, and the combine adds them up.
struct KParts {
  static constexpr int kMaxLog = 2, kUnit = 256;  // of a length; whole stages in every kernel
  int log = 0, length = 0;
};

// The product is dh, the gradient of h = silu(gate) * up without the routing weight. `out`, with
// packed rows, then receives weight * h.
struct SiluGradient {
  static constexpr int kPartColumns = 64;
  GMG_HOST_DEVICE static uint32_t parts_of(uint32_t n) {
    return ceil_div(n, uint32_t{kPartColumns});
  }

  const void* z;  // [rows, 2n]: gates and then ups
  const float* weight;
  void* dz;     // like z, or null for a plain product
  float* dots;  // [rows, parts_of(n)]: parts of the dot product of dh and h
};

// An adapter's term: z[row, n] += the sum over j of x[row, j] * w[g, n, j], all in 16 bits.
struct LowRank {
  const void *x, *w;                    // each group of w is contiguous, in either order
  int rank;                             // a multiple of 8; 0 for no term
  int x_stride, n_stride, rank_stride;  // elements
};

// The first two are for any problem, and the others need a fused one.
struct EpilogueArgs {
  Array bias;
  bool accumulates;  // the result is added to what `out` holds; for plain 16-bit or FP32 operands
  const float* row_weight;  // null for ones
  Activation activation;
  void* preactivation;  // receives z as [rows, n], unless it is null
  DType dtype;          // of that, and of a result of 16 bits
  bool permutes_out;    // the result is K-permuted; see formats/fragment.cuh
  float* out_scales;    // for a result in E4M3: one for each 128 values of a row
  SiluGradient silu_gradient;
  LowRank low_rank;
};

struct GemmProblem {
  int groups, rows, n, k;
  Split split;
  Array sizes;      // [groups], unless kNone
  bool cumulative;  // they are ends, and not counts
  // For a layer's sorted rows.
  const int* first_row;  // where the first group starts, or null for 0
  bool leaves_rest;      // rows outside the groups stay as they are
  int capacity;          // unless 0, each group has room for so many rows, and `sizes` are counts
  // What the host knows where some rows may not exist; 0 stands for `rows`.
  int expected_rows, max_group_rows;
  bool batch_invariant;  // the layer has no other path, however few the rows
  bool pdl;
  bool fused;     // it takes a kernel that can gather, and has the whole epilogue
  int spare_sms;  // that Hopper's GEMM leaves to a kernel that runs beside it

  DType dtype;    // of x
  bool promotes;  // sums move to FP32 after each stage
  Array out;
  int64_t out_row_stride, out_n_stride;  // elements
  // x's scales, and the result, have a row for each row of each group in turn. x's block scales
  // serve one row each, and in a fused problem their group stride adds to that. A K-permuted x has
  // its own k, padded with zeros to a multiple of 32. A quantised w with its rows contiguous has
  // ScaleBlocks as its scales.
  Operand x, w;
  EpilogueArgs epilogue;
  Dependency dependency;
  KParts k_parts;
  Prefetch next;  // by each block that has loaded its last tile

  bool dequantizes() const { return w.spec.bits < x.spec.bits; }
  // Then both operands are Fp8Rows by column.
  bool has_runs() const { return split == Split::kK && x.scale; }
  int likely_rows() const { return expected_rows > 0 ? expected_rows : rows; }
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
enum class Producer : int {
  kTma,
  kElements,     // one by one, for any alignment
  kDequantized,  // x by TMA; w through registers
  kRuns,         // by TMA, with a scale for each row of both
  kSplit,        // by TMA or one by one, for a share of k
  kCopies,       // by cp.async; this and all that follow serve fused problems
  kGather,       // w by TMA, and x's rows by cp.async
  kGatherK,      // where the groups split k: one operand by TMA, and the other's lines by cp.async
  kTransposed,   // as kGather, for a quantised w whose rows are contiguous
  kStrips,       // each warp copies 16 rows of w, and a few of x
};

// How the consumer warpgroups divide the work.
enum class Consumers : int {
  kCooperative,  // each takes half of a tile's columns
  kQuartered,    // each of four takes a quarter of them
  kPingPong,     // they take whole tiles in turn
  kUnswapped,    // each takes 64 rows of x as wgmma's A, which elsewhere is w
};

inline constexpr int kGemmStageK = 128;  // bytes
inline constexpr int kGemmMaxStages = 8, kGemmSharedBytes = 227 << 10;
inline constexpr int kMaxClusterGroups = 96;

struct GemmSchedule {
  int tokens;              // the most that a tile has
  int cluster;             // blocks that share a tile of x, and take adjacent tiles of w
  bool shares_w;           // or they share a tile of w, and split the rows
  int clusters, n_blocks;  // in the grid; along n
  int cluster_group;       // for the greedy scheduler: clusters that take adjacent tiles; else 0
  int stages, stage_bytes;
  Divisor cluster_rows;  // the most that a cluster's tiles have together
  // With a `Dependency`: the adjacent tiles along n that a block draws at once, how many such draws
  // lie side by side, and how many tiles a block of the second GEMM has yet to start when it draws.
  int drawn_tiles, draws_in_stripe, tiles_ahead;
  int w_promotion;              // TMA's loads bring so many bytes of a row of w into L2
  bool loads_in_twos;           // two stages' weights are requested together
  bool streams_w, streams_out;  // L2 should give it up first
  bool keeps_row_starts;        // L2 should give up a tile's first stage of w last, while it runs
  bool loads_scales;            // w's scale bytes suit TMA
  bool copies_odd_rows;         // only w's even rows suit TMA, and the others come by cp.async
  bool stores_boxes;            // the result suits TMA
  bool stores_fours;            // it does not, but lies in aligned vectors of four
};

inline constexpr int kStripeUnit = 256;  // a stripe's columns are a multiple of this

// How the second GEMM of a `Dependency` would go through its columns in stripes.
struct Striping {
  int tiles;      // of a stripe, along n; 0 if it cannot
  int spare_sms;  // for the kernel that reads the stripes
  bool gains;
};

struct GemmEstimate {
  double cost = kUnsupported;  // microseconds, unless the problem is fused
  GemmSchedule schedule{};
  double width = 0, waves = 0;  // a tile's mean tokens; tiles for each SM
  const char* bound = "";
  bool gains_by_overlap = false;  // as the second GEMM of a `Dependency`
  Striping striping{};
  int log_k_parts = 0;  // that would even out the SMs
};

struct GemmKernel : Kernel {
  DType dtype;     // of x
  QuantSpec spec;  // of w
  Producer producer;
  Consumers consumers;
  bool promotes, needs_aligned_scales;
  int step;  // of a tile's tokens
  // Of shared memory: beside the pipeline, and in a stage for w and for each token.
  int fixed_bytes, w_bytes, token_bytes;
  GemmEstimate (*estimate)(const GemmKernel&, const GemmProblem&, const GpuSpec&);
  void (*add)(const GemmKernel&, const GemmProblem&, const GemmSchedule&, Plan&);
  bool serves_dependency = false;
  int stage_k = 0, scale_pitch = 0;  // the second is a weight row's room for scales in a stage
  bool takes_odd_rows = false;       // of 4-bit weights, that start at odd multiples of 8 bytes

  bool fuses() const { return producer >= Producer::kCopies; }
  bool dequantizes() const { return spec.is_quantized() && spec.bits < 8 * size_of(dtype); }
  bool has_long_lines() const { return stage_k * spec.bits == 8 * 128 && spec.bits == 4; }
  bool gathers_rows() const {
    return producer == Producer::kGather || producer == Producer::kTransposed;
  }
  bool needs_permuted_x() const { return producer == Producer::kGather && dequantizes(); }
  bool takes_silu_gradient(const Operand& w) const { return gathers_rows() && !w.k_major; }
};

// The cost models, which lie beside the kernels.
GemmEstimate estimate_sm90(const GemmKernel& kernel, const GemmProblem& p, const GpuSpec& gpu);
GemmEstimate estimate_split(const GemmKernel& kernel, const GemmProblem& p, const GpuSpec& gpu);
GemmEstimate estimate_strips(const GemmKernel& kernel, const GemmProblem& p, const GpuSpec& gpu);
GemmEstimate estimate_portable(const GemmKernel& kernel, const GemmProblem& p, const GpuSpec& gpu);

}  // namespace gmg
