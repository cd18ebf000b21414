// The router's GEMM for many tokens, on the kernel that splits k.

#include "kernels/routing.h"
#include "kernels/sm90/split_gemm/split_gemm.h"

namespace gmg::sm90 {
namespace {

void add_router_tiles(const RouterKernel& kernel, const RouterProblem& p, Plan& plan) {
  if (p.sentinel.chunks > 0) add_sentinel(p.sentinel, plan);
  const int64_t tiles =
      ceil_div(int64_t{p.batch}, kernel.tokens) * ceil_div(p.experts, kernel.weight_rows);
  add_split_gemm(
      kernel,
      {Operand::matrix(p.x, p.dtype, p.tokens, p.k, p.k),
       Operand::matrix(p.weight, p.dtype, p.experts, p.k, p.k), p.dtype, p.out, p.experts,
       p.batch_invariant ? std::clamp(p.k / (16 * kSplitStageK), 1, kMaxSplits)
                         : splits_for(tiles, p.k, plan.gpu)},
      plan);
}

const Register<RouterKernel> registered{
    {{"router_tiles_64", Arch::kSm90, 64, 64}, INT32_MAX, 3., add_router_tiles, false, true},
    {{"router_tiles_128", Arch::kSm90, 128, 128}, INT32_MAX, 10., add_router_tiles, false, true}};

}  // namespace
}  // namespace gmg::sm90
