// The GEMMs of a layer with many tokens: grouped GEMMs that gather one operand as they load it.
//
// Where the groups split the rows, the epilogue may also apply the activation:
//
//   z[row, :] = x[token[row], :] * w[g]^T
//   out[row, :] = activation(weight[row] * z + bias[g])
//
// Where they split k, the result is a weight's gradient, and `token` leads from k to a line of the
// gathered operand.
#pragma once

#include "kernels/gemm.h"
#include "kernels/skinny_gemm.h"

namespace gmg {

// On Hopper, lets a GEMM start on each group as soon as the previous one has stored that group.
struct Dependency {
  // They start at zero: the second GEMM's tickets, and each group's stored rows, summed over n.
  int* counters = nullptr;
  int awaited_tiles = 0;  // for the second GEMM: how many the first has along n
};

// On Hopper, for 16-bit weights whose n is contiguous: the product is dh, the gradient of
// h = silu(gate) * up without the routing weight. `out`, with packed rows, then receives weight *
// h.
struct SiluGradient {
  const void* z;  // [rows, 2n]: gates and then ups
  const float* weight;
  void* dz;     // like z, or null for a plain product
  float* dots;  // [rows, ceil(n / 64)]: parts of the dot product of dh and h
};

// What a GemmProblem lacks. Its `sizes` are ends.
struct Fusion {
  const int* token = nullptr;  // null for the row itself
  bool gathers_w = false;      // where the groups split k; otherwise x is gathered

  Weights weights{};  // for FP8 by FP8, whose two halves may each have their own blocks of scales
  const float* weight = nullptr;  // null for ones
  Activation activation{};
  void* preactivation = nullptr;  // receives z as [rows, n], unless it is null
  DType dtype;                    // of that, and of a result of 16 bits
  bool permutes_out = false;      // the result is in the order that dequantised weights have
  Prefetch next{};                // by each block that has loaded its last tile
  float* out_scales = nullptr;    // for a result in E4M3: one for each 128 values of a row
  Dependency dependency{};
  SiluGradient silu_gradient{};
};

struct FusedKernel {
  std::string name;
  DType dtype;          // of x
  WeightFormat format;  // of `packed`
  bool splits_k, needs_aligned_scales;
  int weight_rows, tokens, step;
  int fixed_bytes, stage_bytes, token_bytes;  // a stage has stage_bytes, and token_bytes for each
  void (*launch)(const GemmProblem&, const Fusion&, const GemmSchedule&, const Stream&);
  Arch arch = Arch::kSm90;
};

}  // namespace gmg
