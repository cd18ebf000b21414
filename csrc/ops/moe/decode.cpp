#include "ops/moe/decode.h"

#include <algorithm>

#include "kernels/quantize.h"
#include "ops/gemm/skinny.h"
#include "ops/moe/arena.h"
#include "ops/moe/single_kernel.h"
#include "ops/routing/validate.h"

namespace gmg {
namespace {

// Returns the bytes that it takes, which `ops.moe_workspace_bytes` bounds.
int64_t lay_out_workspace(LayerProblem& p, int64_t tokens) {
  SkinnyGemm &up = p.up, &down = p.down;
  const int64_t slots = tokens * up.slots.rule.top_k, hidden = down.weights.n;
  Arena arena(p.workspace);
  if (p.router.experts > 0) {
    p.router.out = {arena.take<float>(tokens * p.router.experts), DType::kFloat32};
    up.slots.logits = static_cast<float*>(p.router.out.data);
  }
  up.table = {arena.take<int>(slots), arena.take<float>(slots), arena.take<int>(slots),
              arena.take<Group>(slots),
              arena.take<int>(counter::kSums +
                              std::max(ceil_div(hidden, skinny_stage::kWarpTileRows), slots))};
  down.table = up.table, down.slots = up.slots, down.layer_out = p.out;
  up.out_stride = down.weights.k, down.out_stride = round_up(hidden, 4);
  up.out = {arena.take<uint16_t>(slots * up.out_stride), up.dtype};
  down.x = static_cast<uint8_t*>(up.out.data);
  down.out = {arena.take<float>(slots * down.out_stride), DType::kFloat32};
  if (p.rounds(up.weights)) p.rounded_x = arena.take<uint16_t>(tokens * hidden);
  return arena.used();
}

void round_input(const SkinnyGemm& gemm, void* to, int rows, const Stream& stream) {
  const Weights& w = gemm.weights;
  round_through_fp8({gemm.x, to, gemm.dtype, rows, w.k, w.activation_block()}, stream);
}

// Runs the router, if there is one, and sets every bit from the first counter to `end`.
void route_and_fill_sentinel(const LayerProblem& p, const void* end, const Stream& stream) {
  RouterProblem router = p.router;
  const auto* start = reinterpret_cast<const uint8_t*>(p.up.table.counters);
  router.sentinel = {p.up.table.counters,
                     uint32_t((static_cast<const uint8_t*>(end) - start) / 16)};
  router.experts > 0 ? run_router(router, stream) : launch_sentinel(router.sentinel, stream);
}

struct Chain {
  LayerProblem& p;
  const Stream& stream;
  SkinnyGemm &up = p.up, &down = p.down;
  const int tokens = up.slots.tokens, slots = tokens * up.slots.rule.top_k;
  const bool routes = p.router.experts > 0, has_up = up.weights.n > 0;
  const RowLoad load{slots, up.weights.experts, tokens};
  const SkinnyKernel &up_kernel = select_skinny_kernel(up, load, stream.gpu),
                     &down_kernel = select_skinny_kernel(down, load, stream.gpu);
  const int group_rows =
      std::min({up_kernel.tokens, down_kernel.tokens, tokens, round_up(load.likely_max + 1, 8)});
  bool one_token = false;
  int groups = 0;

  // `blocks_route` if each block routes the tokens, and no kernel of its own groups them.
  void choose_sources(bool blocks_route) {
    one_token = blocks_route && tokens == 1;
    groups = one_token ? slots : std::max<int>(load.max_groups(group_rows), 1);
    up.source = blocks_route ? RowSource::kRouteToken : RowSource::kTable;
    down.source = one_token ? RowSource::kSumToken : up.source;
    // The first kernel waits for the caller's as usual, so later ones may read its inputs early.
    up.start = routes || !one_token ? SkinnyGemm::Start::kPdl : SkinnyGemm::Start::kInOrder;
    down.start = has_up ? SkinnyGemm::Start::kPdlKnowingRows : SkinnyGemm::Start::kPdl;
  }

  SkinnySchedule schedule(const SkinnyKernel& kernel, const SkinnyGemm& gemm) const {
    return schedule_skinny_gemm(kernel, gemm, load, group_rows, groups, stream.gpu);
  }

  void route() const {
    if (routes) run_router(p.router, stream);
    if (!one_token) launch_grouping(up.slots, up.table, group_rows, groups, routes, stream);
  }

  // Both GEMMs, if one kernel can take them as a pair. Returns whether it did.
  bool run_pair() {
    using namespace skinny_stage::persistent;
    if (!up_kernel.persistent() || up_kernel.launch_pair != down_kernel.launch_pair || p.rounded_x)
      return false;
    // The blocks select in their pipelines.
    const bool blocks_route =
        tokens <= kMaxRoutedTokens && slots <= kMaxRoutedSlots &&
        tokens * up.slots.rule.selection_bytes() <= skinny_stage::kMinStages * kWeightBytes;
    choose_sources(blocks_route);
    SkinnyPair pair{up, down, schedule(up_kernel, up), schedule(down_kernel, down)};
    if (!one_token && !pair.share_pipeline()) return false;
    blocks_route && !one_token ? route_and_fill_sentinel(p, up.out.data, stream) : route();
    up_kernel.launch_pair(pair, stream);
    return true;
  }

  void run_apart() {
    choose_sources(tokens == 1 && has_up && up_kernel.takes_one_token() &&
                   down_kernel.takes_one_token());
    if (p.rounded_x) {
      round_input(up, p.rounded_x, tokens, stream);
      up.x = static_cast<uint8_t*>(p.rounded_x);
    }
    route();
    if (has_up) up_kernel.launch(up, schedule(up_kernel, up), stream);
    if (p.rounds(down.weights)) round_input(down, up.out.data, slots, stream);
    down_kernel.launch(down, schedule(down_kernel, down), stream);
  }
};

}  // namespace

int64_t decode_bytes(const LayerProblem& problem, int tokens) {
  LayerProblem copy = problem;
  return lay_out_workspace(copy, tokens);
}

SlotSource run_decode(const LayerProblem& given, const Stream& stream) {
  LayerProblem p = given;
  lay_out_workspace(p, p.up.slots.tokens);
  if (SingleLayer whole; const SingleKernel* kernel = plan_single_kernel(p, stream.gpu, whole)) {
    // The workspace has the activations right after the counters.
    const int64_t slots = p.up.slots.tokens * p.up.slots.rule.top_k;
    route_and_fill_sentinel(p, p.down.x + 2 * slots * p.up.out_stride, stream);
    kernel->launch(whole, stream);
    return p.up.slots;
  }
  Chain chain{p, stream};
  if (!chain.run_pair()) chain.run_apart();
  if (!chain.one_token) launch_combine(p.down, p.out, stream);
  return p.up.slots;
}

}  // namespace gmg
