// The launches of the router's GEMM, of selection and of its gradient.

#include "ops/gemm/gemm.h"
#include "ops/routing/routing.h"

namespace gmg {
namespace {

// The router as an ordinary GEMM of one group. Such kernels fill no sentinel.
SkinnyGemm as_gemm(const RouterProblem& p, Plan& plan) {
  if (p.sentinel.chunks > 0) add_sentinel(p.sentinel, plan);
  return {.dtype = p.dtype,
          .x = static_cast<const uint8_t*>(p.x),
          .out = p.out,
          .out_stride = p.experts,
          .weights = Operand::matrix(p.weight, p.dtype, p.experts, p.k, p.k),
          .source = RowSource::kPaddedCounts,
          .rows = p.tokens,
          .batch_invariant = p.batch_invariant};
}

const Register<RouterKernel> registered{
    {{"router_grouped", Arch::kPortable, 128, 256},
     INT32_MAX,
     12.,
     [](const RouterKernel& kernel, const RouterProblem& p, Plan& plan) {
       plan.note(kernel.name, true), plan_gemm(gemm_of(as_gemm(p, plan)), plan);
     }}};

}  // namespace

void plan_router(const RouterProblem& p, Plan& plan) {
  if (p.tokens == 0 || p.experts == 0) return;
  if (!p.fp32_weight && (p.k % 8 != 0 || p.k == 0 || p.experts > kMaxRouterExperts))
    return plan_skinny_gemm(as_gemm(p, plan), plan);
  const RouterKernel& kernel = found(
      cheapest<RouterKernel>(plan, [&](const RouterKernel& k) { return k.cost(p, plan.gpu); }));
  kernel.add(kernel, p, plan);
}

void plan_route(const RouteProblem& problem, Plan& plan) {
  plan_router(problem.router, plan);
  add_select(problem.select, true, plan);
}

void plan_selection_gradient(const SelectionGradientProblem& p, Plan& plan) {
  SelectionGradient terms = p.selection;
  const int experts = terms.rule.experts;
  if (terms.out.data) add_selection_gradient(terms, plan);
  terms.out = {p.workspace, DType::kFloat32}, terms.out_stride = experts;
  for (const Array* sum : {&p.for_scale, &p.for_bias}) {
    if (!sum->data) continue;
    terms.for_scale = sum == &p.for_scale;
    add_selection_gradient(terms, plan);
    add_sums({terms.out, experts, nullptr, nullptr, nullptr, 1, terms.tokens, experts, *sum}, plan);
  }
}

}  // namespace gmg
