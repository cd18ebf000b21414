#include "ops/routing/routing.h"

namespace gmg {

RoutingRule RoutingArguments::check(int64_t experts, const Tensor& source) const {
  require_experts(experts, source.name);
  require(scoring >= 0 && scoring <= 2, "scoring",
          "must be 0 (softmax), 1 (sigmoid) or 2 (sqrt_softplus); got ", scoring);
  require(std::isfinite(scale), "scale", "must be finite; got ", scale);
  require(num_groups >= 1 && experts % num_groups == 0 && num_groups <= kMaxExperts, "num_groups",
          "must divide the number of experts, ", experts, "; got ", num_groups);
  require(top_groups >= 1 && top_groups <= num_groups, "top_groups",
          "must be from 1 to num_groups = ", num_groups, "; got ", top_groups);
  const int64_t eligible = experts / num_groups * top_groups;
  require(top_k >= 1 && top_k <= std::min<int64_t>(eligible, kMaxTopK), "top_k",
          "must be from 1 to ", kMaxTopK, ", and at most the ", eligible,
          " experts that can win; got ", top_k);
  for (const auto* vector : {&expert_scale, &selection_bias, &logit_bias}) {
    if (!*vector) continue;
    require_float(**vector);
    require_shape(**vector, {experts}, "[E]");
    require_contiguous(**vector, 1);
  }
  return {.experts = static_cast<int>(experts),
          .top_k = static_cast<int>(top_k),
          .scoring = static_cast<Scoring>(scoring),
          .renormalize = renormalize,
          .scale = static_cast<float>(scale),
          .groups = static_cast<int>(num_groups),
          .top_groups = static_cast<int>(top_groups),
          .group_size = static_cast<int>(experts / num_groups),
          .expert_scale = Array(expert_scale),
          .selection_bias = Array(selection_bias),
          .logit_bias = Array(logit_bias)};
}

int check_hidden(const Tensor& hidden) {
  require_dtype(hidden, {DType::kBFloat16, DType::kFloat16});
  require_contiguous(hidden);
  return require_rows(hidden, "[..., H]");
}

RouterProblem check_router(const Tensor& hidden, const Tensor& weight) {
  const int tokens = check_hidden(hidden);
  require_dtype(weight, {hidden.dtype, DType::kFloat32});
  require_dim(weight, 2, "[E, H]");
  require_shape(weight, {weight.size(0), hidden.size(-1)}, "[E, H]");
  const bool fp32 = weight.dtype == DType::kFloat32;
  require(!fp32 || weight.size(0) <= kMaxRouterExperts, weight.name, "in FP32, E must be at most ",
          kMaxRouterExperts, "; got ", weight.size(0));
  require_contiguous(weight);
  return {.x = hidden.data,
          .weight = weight.data,
          .dtype = hidden.dtype,
          .tokens = tokens,
          .experts = require_int(weight.size(0), weight.name, "E"),
          .k = require_int(hidden.size(-1), hidden.name, "H"),
          .fp32_weight = fp32};
}

RouterProblem validate_router(const Tensor& hidden, const Tensor& weight, const Tensor& out,
                              bool batch_invariant) {
  RouterProblem problem = check_router(hidden, weight);
  problem.batch_invariant = batch_invariant;
  require_dtype(out, {hidden.dtype, DType::kFloat32});
  require_shape_like(out, hidden, problem.experts, "[..., E]");

  require_contiguous(out, 1);
  problem.out = Array(out);
  return problem;
}

SelectProblem validate_select(const Tensor& logits, const RoutingArguments& routing,
                              const Tensor& weights, const Tensor& ids) {
  require_float(logits);
  const int tokens = require_rows(logits, "[..., E]");
  const RoutingRule rule = routing.check(logits.size(-1), logits);
  require_dtype(weights, {DType::kFloat32});
  require_dtype(ids, {DType::kInt32});
  for (const Tensor* result : {&weights, &ids})
    require_shape_like(*result, logits, rule.top_k, "[..., top_k]");
  for (const Tensor* tensor : {&logits, &weights, &ids}) require_contiguous(*tensor, 1);
  return {rule, Array(logits), tokens, weights.as<float>(), ids.as<int32_t>()};
}

RouteProblem validate_route(const Tensor& hidden, const Tensor& weight,
                            const RoutingArguments& routing, const Tensor& logits,
                            const Tensor& weights, const Tensor& ids, bool batch_invariant) {
  routing.check(check_router(hidden, weight).experts, weight);
  require_dtype(logits, {DType::kFloat32});
  return {validate_router(hidden, weight, logits, batch_invariant),
          validate_select(logits, routing, weights, ids)};
}

SelectionGradientProblem validate_selection_gradient(
    const Tensor& gradient, const Tensor& logits, const RoutingArguments& routing,
    const Tensor& ids, const OptionalTensor& workspace, const OptionalTensor& for_logits,
    const OptionalTensor& for_scale, const OptionalTensor& for_bias) {
  require_dim(logits, 2, "[T, E]");
  const SelectProblem select = validate_select(logits, routing, gradient, ids);
  require(workspace || (!for_scale && !for_bias), "workspace",
          "must be a tensor for the gradient of a scale or a bias; got None");
  if (workspace) require_dtype(*workspace, {DType::kFloat32});
  const OptionalTensor* const results[] = {&workspace, &for_logits, &for_scale, &for_bias};
  for (int i = 0; i < 4; ++i) {
    if (!*results[i]) continue;
    const Tensor& result = **results[i];
    require_float(result);
    require_shape(result, Shape(logits.sizes.data() + i / 2, 2 - i / 2), i < 2 ? "[T, E]" : "[E]");
  }

  for (const auto* result : {&workspace, &for_scale, &for_bias}) require_contiguous(*result, 1);
  const int64_t stride = for_logits && select.tokens > 1 ? for_logits->stride(0) : logits.size(1);
  if (for_logits) {
    require_layout(for_logits->is_contiguous(1) && stride >= logits.size(1), *for_logits,
                   "each row must be contiguous");
  }
  return {{select.rule, select.logits, select.ids, select.weights, select.tokens, false,
           Array(for_logits), stride},
          Array(for_scale),
          Array(for_bias),
          workspace ? workspace->as<float>() : nullptr};
}

}  // namespace gmg
