// Validation and kernel choice for the router's GEMM and for selection.
#pragma once

#include "kernels/gradient.h"
#include "ops/weights.h"

namespace gmg {

// What a grid's second dimension holds.
inline constexpr int kMaxRouterExperts = 65535;

// Nine arguments of a raw op.
struct RoutingArguments {
  int64_t top_k, scoring;
  bool renormalize;
  double scale;
  OptionalTensor expert_scale;
  int64_t num_groups, top_groups;
  OptionalTensor selection_bias, logit_bias;

  auto fields() {
    return std::tie(top_k, scoring, renormalize, scale, expert_scale, num_groups, top_groups,
                    selection_bias, logit_bias);
  }

  // `source` is the argument that gives the number of experts.
  RoutingRule check(int64_t experts, const Tensor& source) const;
};

struct RouteProblem {
  RouterProblem router;
  SelectProblem select;
};

// Checks activations [..., H], and returns the number of their rows.
int check_hidden(const Tensor& hidden);
// Checks all but the result.
RouterProblem check_router(const Tensor& hidden, const Tensor& weight);

struct SelectionGradientProblem {
  SelectionGradient selection;
  Array for_scale, for_bias;
  float* workspace;
};

SelectionGradientProblem validate_selection_gradient(
    const Tensor& gradient, const Tensor& logits, const RoutingArguments& routing,
    const Tensor& ids, const OptionalTensor& workspace, const OptionalTensor& for_logits,
    const OptionalTensor& for_scale, const OptionalTensor& for_bias);
void plan_selection_gradient(const SelectionGradientProblem& problem, Plan& plan);

RouterProblem validate_router(const Tensor& hidden, const Tensor& weight, const Tensor& out,
                              bool batch_invariant);
SelectProblem validate_select(const Tensor& logits, const RoutingArguments& routing,
                              const Tensor& topk_weights, const Tensor& topk_ids);
RouteProblem validate_route(const Tensor& hidden, const Tensor& weight,
                            const RoutingArguments& routing, const Tensor& logits,
                            const Tensor& topk_weights, const Tensor& topk_ids,
                            bool batch_invariant);

void plan_router(const RouterProblem& problem, Plan& plan);
inline void plan_select(const SelectProblem& problem, Plan& plan) {
  add_select(problem, false, plan);
}
void plan_route(const RouteProblem& problem, Plan& plan);

}  // namespace gmg
