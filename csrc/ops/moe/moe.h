// The MoE layer: its arguments, its two paths, and training.
#pragma once

#include "kernels/layer.h"
#include "kernels/quantize.h"
#include "kernels/rows.h"
#include "ops/gemm/gemm.h"
#include "ops/routing/routing.h"

namespace gmg {

// What can be forced beside kernels: the layer's path; prefill with the combine beside the down
// projection, or with that GEMM's k in parts; how the backward pass gets a token's row; steps of
// their own for adapters and for FP8's quantising; and backward on expanded weights.
inline constexpr const char *kDecode = "decode", *kPrefill = "prefill", *kStriped = "striped",
                            *kSplitK = "split_k", *kGatheredRows = "gathered_rows",
                            *kCopiedRows = "copied_rows", *kUnfused = "unfused",
                            *kExpanded = "expanded";

inline constexpr const char* kUnalignedRows = "its rows must be aligned to 16 bytes";

// Ten arguments of the layer's raw ops, and the workspace. Only a direct call may lack that.
struct LayerOptions {
  int64_t activation;
  double limit, alpha, up_offset;
  OptionalTensor w13_bias, w2_bias;
  bool interleaved, apply_router_weight_on_input;
  OptionalTensor expert_map;
  std::optional<bool> quantize_activations;
  OptionalTensor workspace;

  auto fields() {
    return std::tie(activation, limit, alpha, up_offset, w13_bias, w2_bias, interleaved,
                    apply_router_weight_on_input, expert_map, quantize_activations, workspace);
  }
};

struct AdapterArguments {
  OptionalTensor a13, b13, a2, b2;
  double scale;

  auto fields() { return std::tie(a13, b13, a2, b2, scale); }
};

// What the layer's raw ops take after `out`.
struct BlockArguments {
  OptionalTensor w13, w13_scale, w13_row_scale, w2, w2_scale, w2_row_scale,
      gate;  // the shared expert
  bool batch_invariant;
  AdapterArguments lora;

  auto fields() {
    return std::tie(w13, w13_scale, w13_row_scale, w2, w2_scale, w2_row_scale, gate,
                    batch_invariant, lora);
  }
};

// The inputs of fused_experts, which its backward pass has too.
struct ExpertsArguments {
  Tensor hidden;
  WeightArguments w13, w2;
  Tensor weights, ids;
  LayerOptions options;

  auto fields() { return std::tie(hidden, w13, w2, weights, ids, options); }
};

// The gradients to write. The work for an absent one is skipped.
struct GradientArguments {
  OptionalTensor hidden, w13, w2, weights, w13_bias, w2_bias, a13, b13, a2, b2;

  auto fields() { return std::tie(hidden, w13, w2, weights, w13_bias, w2_bias, a13, b13, a2, b2); }
};

struct WeightGradient {
  Array matrices;
  bool transposed;
};

struct BackwardProblem {
  LayerProblem layer;
  const void* dy;
  Array for_hidden, for_weights, for_w13_bias, for_w2_bias;
  WeightGradient for_w13, for_w2;
  Array for_a13, for_b13, for_a2, for_b2;
  bool fp8;  // the four products are in FP8
};

// All that the backward pass's workspace depends on.
struct BackwardSizes {
  int64_t slots, hidden, intermediate, w13_rows, experts;
  int64_t ranks;  // of both adapters together
  bool fp8, quantized;
  // Quantised weights take room for their scales or for their expanded values, a few experts at a
  // time. This asks for enough for the second, although less will do.
  bool expands;
};
BackwardSizes sizes_of(const BackwardProblem& problem);

LayerProblem validate_fused_experts(const ExpertsArguments& arguments, const Tensor& out,
                                    const BlockArguments& block,
                                    const OptionalTensor& hidden_scale);
LayerProblem validate_fused_moe(const Tensor& hidden, const Tensor& router_weight,
                                const WeightArguments& w13, const WeightArguments& w2,
                                const RoutingArguments& routing, const LayerOptions& options,
                                const Tensor& out, const BlockArguments& block);
LayerProblem validate_masked_experts(const Tensor& hidden, const WeightArguments& w13,
                                     const WeightArguments& w2, const Tensor& expert_counts,
                                     const LayerOptions& options, const Tensor& out,
                                     bool batch_invariant, const OptionalTensor& hidden_scale);
// For training, the forward pass keeps the preactivation, with a row for each slot that is not
// empty, in the order of the stable sort. The backward pass sorts again, and needs nothing else but
// the adapters' projections, in that order too.
LayerProblem validate_saving_layer(const ExpertsArguments& arguments, const Tensor& out,
                                   const Tensor& preactivation, const BlockArguments& block,
                                   const OptionalTensor& shared_preactivation,
                                   const OptionalTensor& projections);
BackwardProblem validate_backward(const Tensor& gradient, const Tensor& preactivation,
                                  const ExpertsArguments& arguments,
                                  const GradientArguments& gradients, const AdapterArguments& lora,
                                  bool fp8, const OptionalTensor& projections);

void plan_layer(LayerProblem problem, Plan& plan);
void plan_backward(const BackwardProblem& problem, Plan& plan);

int64_t saving_workspace_bytes(int64_t tokens, int64_t top_k, int64_t hidden, int64_t intermediate,
                               int experts);
int64_t backward_workspace_bytes(const BackwardSizes& sizes);

// The two paths. `ops.moe_workspace_bytes` bounds their bytes, and their planners return where
// later kernels find the routing.
int64_t decode_bytes(LayerProblem problem, int tokens);
int64_t prefill_bytes(const LayerProblem& problem, int tokens);
SlotSource plan_decode(LayerProblem problem, Plan& plan);
SlotSource plan_prefill(LayerProblem problem, Plan& plan);
// Sets `prefill`, `quantizes_x`, `quantizes_h` and `unfused`.
void choose_path(LayerProblem& problem, Plan& plan, bool prefers_prefill = false);

// The layer as one or two problems with their paths, to run in order. A shared expert joins the
// routed ones where it can. Otherwise it runs first, and they add to its result.
std::vector<LayerProblem> passes_of(const LayerProblem& problem, Plan& plan);
// The shared expert, as a layer with no routed slots.
LayerProblem shared_expert_alone(const LayerProblem& problem);

// Quantises rows of `k` values for a GEMM with `w`, or without `scales` rounds them through FP8.
Fp8QuantizeProblem quantizing(const LayerProblem& problem, const Operand& w, const void* from,
                              void* to, float* scales, int rows, int k);

// A layer's GEMM over its sorted rows.
GemmProblem gemm_over(const SortedRows& sorted, const Operand& x, const Operand& w, DType dtype,
                      Array out, int64_t out_stride);

// A fused one of `rows` packed rows of type `operand`, less the addresses of x and the result.
GemmProblem fused_gemm(const SkinnyGemm& gemm, const SortedRows& sorted, int rows, DType operand);

// Projects `x` by the adapter, if there is one, and returns the term that a GEMM is then to add.
LowRank plan_projection(const Adapter& adapter, const RowView& x, const RowView& projected,
                        const LayerProblem& layer, const SortedRows& sorted, Plan& plan);
// Adds that term, if there is one, to `out` in a GEMM of its own.
void plan_low_rank(const Adapter& adapter, const LowRank& term, const RowView& out,
                   const LayerProblem& layer, const SortedRows& sorted, Plan& plan);

// What prefill's two GEMMs are for adapters that no fused kernel serves. It takes any shape.
struct UnfusedRows {
  SortedRows sorted;
  RowView z, h, y;
};
void plan_unfused(const LayerProblem& problem, const SlotSource& slots, const UnfusedRows& rows,
                  Plan& plan);

// Hands out parts of a workspace, each at a multiple of 128 bytes from its start. Without memory it
// only counts.
class Arena {
 public:
  explicit Arena(void* memory = nullptr) : start_(reinterpret_cast<uintptr_t>(memory)) {}

  template <class T>
  T* take(int64_t count) {
    const int64_t offset = used_;
    used_ = round_up(used_ + count * static_cast<int64_t>(sizeof(T)), 128);
    return reinterpret_cast<T*>(start_ + offset);
  }

  SortedRows sorted_rows(int64_t slots, int experts) {
    return {take<int>(experts), take<int>(experts),
            take<int>(slots),   take<float>(slots),
            take<int>(slots),   take<int>(ceil_div(slots, kSortSection) * experts)};
  }

  int64_t used() const { return used_; }

 private:
  uintptr_t start_;
  int64_t used_ = 0;
};

}  // namespace gmg
