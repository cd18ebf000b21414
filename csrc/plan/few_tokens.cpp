#include "plan/few_tokens.h"

#include <algorithm>

#include "core/quantize.h"
#include "plan/arena.h"
#include "plan/expert_gemm.h"
#include "plan/routing.h"
#include "plan/token_layer.h"

namespace gmg {
namespace {

// Returns the bytes that it takes, which `ops.moe_workspace_bytes` bounds.
int64_t lay_out_workspace(LayerProblem& p, int64_t tokens) {
  ExpertGemm &up = p.up, &down = p.down;
  const int64_t slots = tokens * up.slots.rule.top_k, hidden = down.weights.n;
  Arena arena(p.workspace);
  if (p.router.experts > 0) {
    p.router.out = {arena.take<float>(tokens * p.router.experts), DType::kFloat32};
    up.slots.logits = static_cast<float*>(p.router.out.data);
  }
  up.table = {arena.take<int>(slots), arena.take<float>(slots), arena.take<int>(slots),
              arena.take<Group>(slots),
              arena.take<int>(std::max<int64_t>(ceil_div(hidden, expert_stage::kSliceRows), 2))};
  down.table = up.table, down.slots = up.slots, down.layer_out = p.out;
  up.out_stride = down.weights.k, down.out_stride = round_up(hidden, 4);
  up.out = {arena.take<uint16_t>(slots * up.out_stride), up.dtype};
  down.x = static_cast<uint8_t*>(up.out.data);
  down.out = {arena.take<float>(slots * down.out_stride), DType::kFloat32};
  if (p.rounds(up.weights)) p.rounded_x = arena.take<uint16_t>(tokens * hidden);
  return arena.used();
}

void round_input(const ExpertGemm& gemm, void* to, int rows, const Stream& stream) {
  const int k = gemm.weights.k;
  round_through_fp8({gemm.x, to, gemm.dtype, rows, k, gemm.weights.scale ? kFp8Block : k}, stream);
}

void run_token_layer(const TokenKernel& kernel, const TokenLayer& layer, RouterProblem router,
                     const Stream& stream) {
  // The workspace has the activations right after the tickets.
  const uint8_t* end = layer.down.x + 2 * layer.top_k.value * layer.up.out_stride;
  router.blank = {layer.tickets,
                  static_cast<uint32_t>((end - reinterpret_cast<uint8_t*>(layer.tickets)) / 16)};
  router.experts > 0 ? run_router(router, stream) : launch_blanking(router.blank, stream);
  kernel.launch(layer, stream);
}

}  // namespace

int64_t few_tokens_bytes(const LayerProblem& problem, int tokens) {
  LayerProblem copy = problem;
  return lay_out_workspace(copy, tokens);
}

void run_few_tokens(const LayerProblem& given, const Stream& stream) {
  using Start = ExpertGemm::Start;
  LayerProblem problem = given;
  ExpertGemm &up = problem.up, &down = problem.down;
  const int tokens = up.slots.tokens, slots = tokens * up.slots.rule.top_k;
  lay_out_workspace(problem, tokens);
  if (TokenLayer whole; const TokenKernel* kernel = plan_token_layer(problem, stream.gpu, whole)) {
    return run_token_layer(*kernel, whole, problem.router, stream);
  }
  const RowLoad load{slots, up.weights.experts, tokens};
  const ExpertKernel &up_kernel = select_expert_kernel(up, load, stream.gpu),
                     &down_kernel = select_expert_kernel(down, load, stream.gpu);
  const int group_rows =
      std::min({up_kernel.tokens, down_kernel.tokens, tokens, round_up(load.likely_most + 1, 8)});
  const bool has_up = up.weights.n > 0;
  const bool one_token =
      tokens == 1 && has_up && up_kernel.takes_one_token() && down_kernel.takes_one_token();
  const int groups = one_token ? slots : std::max<int>(load.most_groups(group_rows), 1);

  const bool routes = problem.router.experts > 0;
  up.source = one_token ? RowSource::kRouteToken : RowSource::kTable;
  down.source = one_token ? RowSource::kSumToken : RowSource::kTable;
  // The first kernel waits for the caller's as usual, so the later ones may read its inputs early.
  up.start = routes || !one_token ? Start::kEarly : Start::kInOrder;
  down.start = has_up ? Start::kEarlyKnowingRows : Start::kEarly;
  const ExpertSchedule down_schedule =
      schedule_expert_gemm(down_kernel, down, load, group_rows, groups, stream.gpu);

  if (problem.rounded_x) {
    round_input(up, problem.rounded_x, tokens, stream);
    up.x = static_cast<uint8_t*>(problem.rounded_x);
  }
  if (routes) run_router(problem.router, stream);
  if (!one_token) launch_grouping(up.slots, up.table, group_rows, groups, routes, stream);
  if (has_up) {
    ExpertSchedule up_schedule =
        schedule_expert_gemm(up_kernel, up, load, group_rows, groups, stream.gpu);
    up_schedule.next = first_reads(down, down_schedule);
    up_kernel.launch(up, up_schedule, stream);
  }
  if (problem.rounds(down.weights)) round_input(down, up.out.data, slots, stream);
  down_kernel.launch(down, down_schedule, stream);
  if (!one_token) launch_combine(down, problem.out, stream);
}

}  // namespace gmg
