// Validation and kernel choice for the router's GEMM and for selection.
#pragma once

#include <optional>
#include <tuple>

#include "kernels/gradient.h"
#include "kernels/routing.h"

namespace gmg {

// Nine arguments of a raw op.
struct RoutingArguments {
  int64_t top_k, scoring;
  bool renormalize;
  double scale;
  std::optional<Tensor> expert_scale;
  int64_t num_groups, top_groups;
  std::optional<Tensor> selection_bias, logit_bias;

  auto fields() {
    return std::tie(top_k, scoring, renormalize, scale, expert_scale, num_groups, top_groups,
                    selection_bias, logit_bias);
  }

  // Checks all but the layout. `source` is the argument that gives the number of experts.
  RoutingRule check(int64_t experts, const Tensor& source) const;
  void check_layout() const;
  void check_no_overlap(const Tensor& written) const;
};

struct RouteProblem {
  RouterProblem router;
  SelectProblem select;
};

// Checks activations [..., H], and returns the number of their rows.
int check_hidden(const Tensor& hidden);
// Checks all but the layout and the result.
RouterProblem check_router(const Tensor& hidden, const Tensor& weight);

struct SelectionGradientProblem {
  SelectionGradient selection;
  Array for_scale, for_bias;
  float* workspace;
};

SelectionGradientProblem validate_selection_gradient(const Tensor& gradient, const Tensor& logits,
                                                     const RoutingArguments& routing,
                                                     const Tensor& ids,
                                                     const std::optional<Tensor>& workspace,
                                                     const std::optional<Tensor>& for_logits,
                                                     const std::optional<Tensor>& for_scale,
                                                     const std::optional<Tensor>& for_bias);
void run_selection_gradient(const SelectionGradientProblem& problem, const Stream& stream);

RouterProblem validate_router(const Tensor& hidden, const Tensor& weight, const Tensor& out);
SelectProblem validate_select(const Tensor& logits, const RoutingArguments& routing,
                              const Tensor& topk_weights, const Tensor& topk_ids);
RouteProblem validate_route(const Tensor& hidden, const Tensor& weight,
                            const RoutingArguments& routing, const Tensor& logits,
                            const Tensor& topk_weights, const Tensor& topk_ids);

void run_router(const RouterProblem& problem, const Stream& stream);
void run_select(const SelectProblem& problem, const Stream& stream);
void run_route(const RouteProblem& problem, const Stream& stream);

}  // namespace gmg
