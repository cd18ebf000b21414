// The layer's path for few rows an expert. It takes every shape, format and alignment.
//
// One token takes three launches: the router; gate and up, which selects for itself; and down,
// which also sums. More tokens add a kernel that sums, and unless the GEMMs route them, one that
// selects and groups. For a few tokens with small quantised experts, all after the router is one.

#include "kernels/single_kernel.h"
#include "kernels/skinny_schedule.h"
#include "ops/moe/moe.h"

namespace gmg {
namespace {

struct Scratch {
  uint8_t* x;  // of 16 bits, where the input is dequantised or rounded
  int64_t bytes;
};

Scratch lay_out_workspace(LayerProblem& p, int64_t tokens) {
  SkinnyGemm &up = p.up, &down = p.down;
  const int64_t slots = tokens * up.slots.places(), hidden = down.weights.rows;
  const int64_t routed = p.masked ? 0 : slots;
  Arena arena(p.workspace);
  if (p.router.experts > 0) {
    p.router.out = {arena.take<float>(tokens * p.router.experts), DType::kFloat32};
    up.slots.logits = static_cast<float*>(p.router.out.data), p.router.may_start_early = true;
  }
  float* gates = p.gate().data ? arena.take<float>(tokens) : nullptr;
  up.table = {arena.take<int>(routed),
              arena.take<float>(routed),
              arena.take<int>(routed),
              arena.take<Group>(routed),
              arena.take<int>(counter::kSums +
                              std::max(ceil_div(hidden, skinny_stage::kWarpTileRows), routed)),
              gates};
  down.table = up.table, down.slots = up.slots, down.layer_out = p.out;
  up.out_stride = down.weights.k, down.out_stride = round_up(hidden, 4);
  up.out = {arena.take<uint16_t>(slots * up.out_stride), up.dtype};
  down.x = static_cast<uint8_t*>(up.out.data);
  down.out = {arena.take<float>(routed * down.out_stride), DType::kFloat32};
  const bool copies = p.x.spec.is_quantized() || p.quantizes_input();
  uint8_t* x = arena.take<uint8_t>(copies * 2 * tokens * hidden);
  return {x, arena.used()};
}

void round_input(const LayerProblem& p, const SkinnyGemm& gemm, void* to, int rows, Plan& plan) {
  add_quantize_fp8(quantizing(p, gemm.weights, gemm.x, to, nullptr, rows, gemm.weights.k), plan);
}

void prepare_input(LayerProblem& p, uint8_t* x, Plan& plan) {
  if (p.x.spec.is_quantized()) {
    add_copy({p.x, p.live, {x, p.up.dtype}}, plan);
  } else if (p.quantizes_input()) {
    round_input(p, p.up, x, p.x.rows, plan);
  } else {
    return;
  }
  p.up.x = x;
}

// For a masked layout that the prefill kernels cannot take.
void plan_masked(LayerProblem& p, Plan& plan) {
  p.down.out = p.out, p.down.out_stride = p.x.k;
  for (SkinnyGemm* gemm : {&p.up, &p.down}) {
    gemm->slots = {}, gemm->source = RowSource::kPaddedCounts, gemm->leaves_rest = true;
    gemm->rows = p.x.rows, gemm->counts = p.live.counts;
  }
  if (p.up.weights.rows > 0) plan_skinny_gemm(p.up, plan);
  if (p.rounds(p.down.weights)) round_input(p, p.down, p.up.out.data, p.x.rows, plan);
  plan_skinny_gemm(p.down, plan);
}

// Runs the router, if there is one, and sets every bit from the first counter to `end`.
void route_and_fill_sentinel(const LayerProblem& p, const void* end, Plan& plan) {
  RouterProblem router = p.router;
  const auto* start = reinterpret_cast<const uint8_t*>(p.up.table.counters);
  router.sentinel = {p.up.table.counters,
                     uint32_t((static_cast<const uint8_t*>(end) - start) / 16)};
  router.experts > 0 ? plan_router(router, plan) : add_sentinel(router.sentinel, plan);
}

struct SkinnyPath {
  LayerProblem& p;
  Plan& plan;
  SkinnyGemm &up = p.up, &down = p.down;
  const int tokens = up.slots.tokens, slots = p.slots();
  const bool routes = p.router.experts > 0, has_up = up.weights.rows > 0;
  const RowLoad load{slots, up.weights.groups, tokens};
  const SkinnyKernel &up_kernel = select_skinny_kernel(up, load, plan),
                     &down_kernel = select_skinny_kernel(down, load, plan);
  // Routing may be skewed, so the persistent kernel, whose work follows a group's true rows, takes
  // the largest groups that it can.
  const int group_rows =
      std::min({up_kernel.tokens, down_kernel.tokens, tokens,
                up_kernel.persistent() ? tokens : round_up(load.likely_max + 1, 8)});
  bool one_token = false;
  int groups = 0;

  // `blocks_route` if each block routes the tokens, and no kernel of its own groups them.
  void choose_sources(bool blocks_route) {
    one_token = blocks_route && tokens == 1;
    groups = one_token ? slots : std::max<int>(load.max_groups(group_rows), 1);
    up.source = blocks_route ? RowSource::kRouteToken : RowSource::kTable;
    down.source = one_token ? RowSource::kSumToken : up.source;
    // The first kernel waits for the caller's as usual, so later ones may read its inputs at once.
    up.start = routes || !one_token ? SkinnyGemm::Start::kPdl : SkinnyGemm::Start::kInOrder;
    down.start = has_up ? SkinnyGemm::Start::kPdlKnowingRows : SkinnyGemm::Start::kPdl;
  }

  SkinnySchedule schedule(const SkinnyKernel& kernel, const SkinnyGemm& gemm) const {
    return schedule_skinny_gemm(kernel, gemm, load, group_rows, groups, plan.gpu);
  }

  void route() const {
    if (routes) plan_router(p.router, plan);
    if (!one_token) add_grouping(up.slots, up.table, group_rows, groups, routes, plan);
  }

  // Both GEMMs, if one kernel can take them as a pair. Returns whether it did.
  bool plan_pair() {
    using namespace skinny_stage::persistent;
    if (!up_kernel.persistent() || up_kernel.add_pair != down_kernel.add_pair ||
        p.quantizes_input() || p.rounds(down.weights))
      return false;
    // The blocks select in their pipelines.
    const bool blocks_route =
        tokens <= kMaxRoutedTokens && up.slots.routed_slots() <= kMaxRoutedSlots &&
        tokens * up.slots.rule.selection_bytes() <= skinny_stage::kMinStages * kWeightBytes;
    choose_sources(blocks_route);
    SkinnyPair pair{
        up, down, up_kernel, down_kernel, schedule(up_kernel, up), schedule(down_kernel, down)};
    if (!one_token && !pair.share_pipeline()) return false;
    blocks_route && !one_token ? route_and_fill_sentinel(p, up.out.data, plan) : route();
    up_kernel.add_pair(pair, plan);
    return true;
  }

  void plan_apart() {
    choose_sources(tokens == 1 && has_up && up_kernel.takes_one_token() &&
                   down_kernel.takes_one_token());
    up.slots.gate = {};
    if (p.gate().data) add_gates({p.x, up.dtype, p.gate(), up.table.gates}, plan);
    route();
    if (has_up) up_kernel.add(up_kernel, up, schedule(up_kernel, up), plan);
    if (p.rounds(down.weights)) round_input(p, down, up.out.data, slots, plan);
    down_kernel.add(down_kernel, down, schedule(down_kernel, down), plan);
  }
};

}  // namespace

int64_t decode_bytes(LayerProblem p, int tokens) { return lay_out_workspace(p, tokens).bytes; }

SlotSource plan_decode(LayerProblem p, Plan& plan) {
  const SlotSource slots = p.up.slots;
  prepare_input(p, lay_out_workspace(p, slots.tokens).x, plan);
  if (p.masked) return plan_masked(p, plan), slots;
  p.up.slots_per_x_row = Divisor(std::max(slots.rule.top_k, 1));
  p.up.first_shared_slot = slots.routed_slots(), p.up.slots.gate = p.gate();
  if (SingleLayer whole; const SingleKernel* kernel = select_single_kernel(p, whole, plan)) {
    // The workspace has the activations right after the counters.
    route_and_fill_sentinel(p, p.down.x + 2 * int64_t{p.slots()} * p.up.out_stride, plan);
    kernel->add(*kernel, whole, plan);
    return p.up.slots;
  }
  SkinnyPath path{p, plan};
  if (!path.plan_pair()) path.plan_apart();
  if (!path.one_token) add_combine(p.down, p.out, plan);
  return p.up.slots;
}

}  // namespace gmg
