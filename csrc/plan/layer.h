// Validation of the MoE layer, its scratch memory, and its chain of kernels.
#pragma once

#include "core/layer.h"
#include "plan/routing.h"
#include "plan/weights.h"

namespace gmg {

// The arguments that both of the layer's raw ops end with.
struct LayerArguments {
  int64_t activation;
  double limit, alpha, up_offset;
  std::optional<Tensor> w13_bias, w2_bias;
  bool interleaved, apply_router_weight_on_input;
  std::optional<Tensor> expert_map;
  bool quantize_activations;
  Tensor workspace, out;

  auto fields() {
    return std::tie(activation, limit, alpha, up_offset, w13_bias, w2_bias, interleaved,
                    apply_router_weight_on_input, expert_map, quantize_activations, workspace, out);
  }
};

LayerProblem validate_fused_experts(const Tensor& hidden, const WeightArguments& w13,
                                    const WeightArguments& w2, const Tensor& topk_weights,
                                    const Tensor& topk_ids, const LayerArguments& options);
LayerProblem validate_fused_moe(const Tensor& hidden, const Tensor& router_weight,
                                const WeightArguments& w13, const WeightArguments& w2,
                                const RoutingArguments& routing, const LayerArguments& options);

// One token takes three launches: the router; gate and up, which selects for itself; and down,
// which also sums. With small quantised experts the last two are one. More tokens add a kernel that
// selects and groups, and one that sums.
void run_layer(const LayerProblem& problem, const Stream& stream);

}  // namespace gmg
