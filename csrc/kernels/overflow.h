// Keeps an FP16 layer from overflowing on the way to a result that FP16 holds.
//
// The layer's kernels hand each other values in FP16. One that overflows becomes an infinity, which
// no later step makes finite again. So afterwards a kernel looks for tokens with finite inputs and
// other results, and computes those again in FP32. That is slow, but most calls have none.
#pragma once

#include "kernels/adapter.h"

namespace gmg {

// Mends `out`, the layer's result for the tokens of `up.slots`.
struct ResultRepair {
  SkinnyGemm up, down, shared_up, shared_down;
  Adapter up_adapter, down_adapter;
  bool shared;
  Array gate;
  Operand x;
  Array counts;  // in a masked layout, where each token has one slot: its group's expert
  Array out;
};
void add_overflow_repair(const ResultRepair& problem, Plan& plan);

// Mends a token's gradients, and its slots' rows of dz and h; see ops/moe/backward.cpp. It writes
// those rows in BF16, and says for every row whether it did.
struct GradientRepair {
  SkinnyGemm up, down;
  Adapter up_adapter, down_adapter;
  RowView projected;  // all of a row's projections, which may overflow too
  const void *dy, *preactivation;
  const int* row;  // of each slot
  void *dz, *h;
  int64_t dz_stride, h_stride;
  bool* in_bf16;  // [rows]
  Array for_hidden, for_weights;
  bool for_bias;  // as in ActivationGradient
};
void add_gradient_repair(const GradientRepair& problem, Plan& plan);

// Projects such rows again, to BF16.
void add_projection_repair(const Projection& problem, const bool* in_bf16, Plan& plan);

// For each expert with such a row: out[expert, i, j] = the sum over its rows of
// left[row, i] * right[row, j]. The rows of tokens are always in FP16.
struct WeightGradientRepair {
  const int* ends;
  const bool* in_bf16;
  RowView left, right;  // without data, the right rows are ones
  int experts, left_width, right_width;
  Array out;
  bool transposed;  // out is [expert, j, i]
};
void add_weight_gradient_repair(const WeightGradientRepair& problem, Plan& plan);

}  // namespace gmg
