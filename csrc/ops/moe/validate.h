// Validation of the MoE layer, and the choice between the paths for few and for many tokens.
#pragma once

#include "kernels/layer.h"
#include "ops/routing/validate.h"
#include "ops/weights.h"

namespace gmg {

// The most tokens that each path takes at once. They bound the workspace.
inline constexpr int kDecodeChunk = 1024, kPrefillChunk = 32768;

// Ten arguments of the layer's raw ops.
struct LayerOptions {
  int64_t activation;
  double limit, alpha, up_offset;
  std::optional<Tensor> w13_bias, w2_bias;
  bool interleaved, apply_router_weight_on_input;
  std::optional<Tensor> expert_map;
  std::optional<bool> quantize_activations;

  auto fields() {
    return std::tie(activation, limit, alpha, up_offset, w13_bias, w2_bias, interleaved,
                    apply_router_weight_on_input, expert_map, quantize_activations);
  }
};

// The inputs of fused_experts, which its backward pass has too.
struct ExpertsArguments {
  Tensor hidden;
  WeightArguments w13, w2;
  Tensor weights, ids;
  LayerOptions options;

  auto fields() { return std::tie(hidden, w13, w2, weights, ids, options); }

  // These check all but the layouts.
  LayerProblem check() const;
  LayerProblem check(const Tensor& workspace, const Tensor& out) const;

  void check_no_overlap(const Tensor& written) const;
  void check_layout() const;
};

void require_workspace(const Tensor& workspace);

LayerProblem validate_fused_experts(const ExpertsArguments& arguments, const Tensor& workspace,
                                    const Tensor& out);

// Unless it `Runs`, the workspace may have any size.
template <bool Runs>
LayerProblem validate_fused_moe(const Tensor& hidden, const Tensor& router_weight,
                                const WeightArguments& w13, const WeightArguments& w2,
                                const RoutingArguments& routing, const LayerOptions& options,
                                const Tensor& workspace, const Tensor& out);

void run_layer(const LayerProblem& problem, const Stream& stream);

}  // namespace gmg
