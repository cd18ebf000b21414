#include "ops/routing/validate.h"

#include <cmath>
#include <utility>

#include "common/check.h"
#include "common/registry.h"
#include "ops/gemm/planner.h"
#include "ops/gemm/skinny.h"

namespace gmg {
namespace {

// What a grid's second dimension holds.
constexpr int kMaxRouterExperts = 65535;

SelectProblem check_select(const Tensor& logits, const RoutingArguments& routing,
                           const Tensor& weights, const Tensor& ids) {
  require_float(logits);
  const int tokens = require_rows(logits, "[..., E]");
  const RoutingRule rule = routing.check(logits.size(-1), logits);
  require_dtype(weights, {DType::kFloat32});
  require_dtype(ids, {DType::kInt32});
  for (const Tensor* result : {&weights, &ids}) {
    require_shape_like(*result, logits, rule.top_k, "[..., top_k]");
    routing.check_no_overlap(*result);
  }
  require_no_overlap(weights, logits, ids);
  require_no_overlap(ids, logits);
  return {rule, Array(logits), tokens, weights.as<float>(), ids.as<int32_t>()};
}

void check_select_layout(const Tensor& logits, const RoutingArguments& routing,
                         const Tensor& weights, const Tensor& ids) {
  for (const Tensor* tensor : {&logits, &weights, &ids}) require_contiguous(*tensor, 1);
  routing.check_layout();
}

// The bytes that pass through L2 are what differs between the kernels. Without clusters, a tile's
// all go to one SM.
double estimated_cost(const RouterKernel& kernel, const RouterProblem& p, const GpuSpec& gpu) {
  const int64_t max_tokens = int64_t{kernel.max_tokens} * std::max(128 / p.experts, 1);
  if (p.batch > max_tokens || !is_candidate(kernel, gpu)) return kUnsupported;
  const double tiles =
      double(ceil_div(p.batch, kernel.tokens)) * ceil_div(p.experts, kernel.experts);
  const double bytes =
      2. * (std::min(kernel.tokens, p.batch) + std::min(kernel.experts, p.experts)) * p.k;
  // Square tiles take an SM each.
  const double waves = kernel.tokens >= 64 && tiles > gpu.sms ? 1.5 : 1;
  return bytes * (gpu.hopper ? waves * tiles / 8e6 : std::ceil(tiles / gpu.sms) / 6e4) +
         kernel.extra_microseconds;
}

// While this lives, no kernel is forced.
struct Unforced {
  std::string name = std::exchange(forced_kernel, "");
  ~Unforced() { forced_kernel = std::move(name); }
};

void run_as_grouped_gemm(const RouterProblem& p, const Stream& stream) {
  const auto rows = [&](const void* data) {
    return Operand{static_cast<const uint8_t*>(data), 0, 2 * int64_t{p.k}, 2, true};
  };
  GemmProblem gemm{};
  gemm.groups = 1, gemm.rows = p.tokens, gemm.n = p.experts, gemm.k = p.k, gemm.dtype = p.dtype;
  gemm.x = rows(p.x), gemm.w = rows(p.weight);
  gemm.out = p.out, gemm.out_row_stride = p.experts, gemm.out_n_stride = 1;
  if (p.sentinel.chunks > 0) launch_sentinel(p.sentinel, stream);
  run_grouped_gemm(gemm, stream);
}

const Register<RouterKernel> registered{
    {"router_grouped", 128, 256, INT32_MAX, 12., run_as_grouped_gemm, Arch::kPortable}};

}  // namespace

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

void RoutingArguments::check_layout() const {
  for (const auto* vector : {&expert_scale, &selection_bias, &logit_bias})
    require_contiguous(*vector, 1);
}

void RoutingArguments::check_no_overlap(const Tensor& written) const {
  require_no_overlap(written, expert_scale, selection_bias, logit_bias);
}

int check_hidden(const Tensor& hidden) {
  require_dtype(hidden, {DType::kBFloat16, DType::kFloat16});
  return require_rows(hidden, "[..., H]");
}

RouterProblem check_router(const Tensor& hidden, const Tensor& weight) {
  const int tokens = check_hidden(hidden);
  require_dtype(weight, {hidden.dtype});
  require_dim(weight, 2, "[E, H]");
  require_shape(weight, {weight.size(0), hidden.size(-1)}, "[E, H]");
  return {hidden.data,
          weight.data,
          hidden.dtype,
          {},
          tokens,
          require_int(weight.size(0), weight.name, "E"),
          require_int(hidden.size(-1), hidden.name, "H")};
}

RouterProblem validate_router(const Tensor& hidden, const Tensor& weight, const Tensor& out) {
  RouterProblem problem = check_router(hidden, weight);
  require_dtype(out, {hidden.dtype, DType::kFloat32});
  require_shape_like(out, hidden, problem.experts, "[..., E]");
  require_no_overlap(out, hidden, weight);
  require_contiguous(hidden);
  require_contiguous(weight);
  require_contiguous(out, 1);
  problem.out = Array(out);
  return problem;
}

SelectProblem validate_select(const Tensor& logits, const RoutingArguments& routing,
                              const Tensor& weights, const Tensor& ids) {
  const SelectProblem problem = check_select(logits, routing, weights, ids);
  check_select_layout(logits, routing, weights, ids);
  return problem;
}

RouteProblem validate_route(const Tensor& hidden, const Tensor& weight,
                            const RoutingArguments& routing, const Tensor& logits,
                            const Tensor& weights, const Tensor& ids) {
  routing.check(check_router(hidden, weight).experts, weight);
  require_dtype(logits, {DType::kFloat32});
  require_shape_like(logits, hidden, weight.size(0), "[..., E]");
  const SelectProblem select = check_select(logits, routing, weights, ids);
  routing.check_no_overlap(logits);
  require_no_overlap(weights, hidden, weight);
  require_no_overlap(ids, hidden, weight);
  const RouterProblem router = validate_router(hidden, weight, logits);
  check_select_layout(logits, routing, weights, ids);
  return {router, select};
}

SelectionGradientProblem validate_selection_gradient(const Tensor& gradient, const Tensor& logits,
                                                     const RoutingArguments& routing,
                                                     const Tensor& ids,
                                                     const std::optional<Tensor>& workspace,
                                                     const std::optional<Tensor>& for_logits,
                                                     const std::optional<Tensor>& for_scale,
                                                     const std::optional<Tensor>& for_bias) {
  require_dim(logits, 2, "[T, E]");
  const SelectProblem select = check_select(logits, routing, gradient, ids);
  require(workspace || (!for_scale && !for_bias), "workspace",
          "must be a tensor for the gradient of a scale or a bias; got None");
  if (workspace) require_dtype(*workspace, {DType::kFloat32});
  const std::optional<Tensor>* const results[] = {&workspace, &for_logits, &for_scale, &for_bias};
  for (int i = 0; i < 4; ++i) {
    if (!*results[i]) continue;
    const Tensor& result = **results[i];
    require_float(result);
    require_shape(result, Shape(logits.sizes.data() + i / 2, 2 - i / 2), i < 2 ? "[T, E]" : "[E]");
    require_no_overlap(result, gradient, logits, ids);
    routing.check_no_overlap(result);
    for (int j = 0; j < i; ++j) require_no_overlap(result, *results[j]);
  }

  check_select_layout(logits, routing, gradient, ids);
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

void run_selection_gradient(const SelectionGradientProblem& p, const Stream& stream) {
  SelectionGradient terms = p.selection;
  const int experts = terms.rule.experts;
  if (terms.out.data) launch_selection_gradient(terms, stream);
  terms.out = {p.workspace, DType::kFloat32}, terms.out_stride = experts;
  for (const Array* sum : {&p.for_scale, &p.for_bias}) {
    if (!sum->data) continue;
    terms.for_scale = sum == &p.for_scale;
    launch_selection_gradient(terms, stream);
    launch_sums({terms.out, experts, nullptr, nullptr, nullptr, 1, terms.tokens, experts, *sum},
                stream);
  }
}

void run_router(const RouterProblem& p, const Stream& stream) {
  if (p.tokens == 0 || p.experts == 0) return;
  if (p.k % 8 == 0 && p.k > 0 && p.experts <= kMaxRouterExperts) {
    return cheapest<RouterKernel>(
               [&](const RouterKernel& kernel) { return estimated_cost(kernel, p, stream.gpu); })
        .launch(p, stream);
  }
  SkinnyGemm gemm{};
  gemm.weights.format = WeightFormat::kDense;
  gemm.weights.experts = 1, gemm.weights.n = p.experts, gemm.weights.k = p.k;
  gemm.weights.data = static_cast<const uint8_t*>(p.weight),
  gemm.weights.line_stride = 2 * int64_t{p.k};
  gemm.dtype = p.dtype, gemm.x = static_cast<const uint8_t*>(p.x);
  gemm.out = p.out, gemm.out_stride = p.experts;
  gemm.source = RowSource::kPaddedCounts, gemm.rows = p.tokens;
  if (p.sentinel.chunks > 0) launch_sentinel(p.sentinel, stream);
  // A kernel that is forced on a layer is meant for its experts.
  const Unforced unforced;
  run_few_rows(gemm, stream);
}

void run_select(const SelectProblem& problem, const Stream& stream) {
  launch_select(problem, false, stream);
}

void run_route(const RouteProblem& problem, const Stream& stream) {
  run_router(problem.router, stream);
  launch_select(problem.select, true, stream);
}

}  // namespace gmg
