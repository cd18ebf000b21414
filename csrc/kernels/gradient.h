// The backward pass's kernels, other than its GEMMs and sums.
#pragma once

#include "kernels/gemm.h"
#include "kernels/rows.h"

namespace gmg {

// From the gradient of each row's activation to that of its preactivation and its routing weight.
struct ActivationGradient {
  Activation activation;
  DType dtype;
  int slots, top_k, width;  // the activation has `width` values
  bool weight_on_input;
  SortedRows rows;
  SlotSource source;
  const void* preactivation;
  Array bias;

  // In: dy * w2, without the routing weight. Out: the activation, times the routing weight unless
  // that is on the input.
  void* activation_rows;
  void* out;  // null for a forward pass, which only writes the activation, without the weight
  int64_t activation_stride, out_stride;
  // With the weight on the input, the bias's gradient lacks that factor. This writes `out` without
  // it, and nothing else.
  bool for_bias;

  Array weight_gradient;  // [slots]; optional
  // The down projection's bias adds dy * bias to that.
  const void* dy;
  Array down_bias;
  int hidden;
};
void add_activation_gradient(const ActivationGradient& problem, Plan& plan);

// The same for a SiluGradient, whose rows are whole vectors of eight.
struct SiluGradientRows {
  SiluGradient through;
  DType dtype;
  void* h;          // as `activation_rows` above, packed
  const int* rows;  // their number
  int slots, width;
};
void add_silu_gradient(const SiluGradientRows& problem, Plan& plan);

// out[slot] = the sum of its row of `parts`, or 0 for an empty slot.
struct SlotTotals {
  const float* parts;
  const int* row;
  int slots, count;  // a row has `count` parts
  Array out;
};
void add_slot_totals(const SlotTotals& problem, Plan& plan);

// Writes the gradient of each token's logits or, if `for_scale`, its share of expert_scale's.
struct SelectionGradient {
  RoutingRule rule;
  Array logits;
  const int* ids;
  const float* gradient;
  int tokens;
  bool for_scale;
  Array out;
  int64_t out_stride;
};
void add_selection_gradient(const SelectionGradient& problem, Plan& plan);

// out [experts, n, out_stride] = the weights of the experts from `first` on, but for idle ones.
struct Dequantize {
  Operand weights;
  int first, experts;
  const int* counts;
  Array out;
  int64_t out_stride;  // a multiple of 8
};
void add_dequantize(const Dequantize& problem, Plan& plan);

}  // namespace gmg
