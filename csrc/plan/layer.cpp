#include "plan/layer.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/quantize.h"
#include "plan/expert_gemm.h"
#include "plan/token_layer.h"

namespace gmg {
namespace {

Activation check_activation(const LayerArguments& a) {
  require(a.activation >= 0 && a.activation <= 2, "activation",
          "must be 0 (SwiGLU), 1 (gelu_tanh) or 2 (relu2); got ", a.activation);
  const Activation activation{static_cast<Activation::Kind>(a.activation), a.interleaved,
                              static_cast<float>(a.limit), static_cast<float>(a.alpha),
                              static_cast<float>(a.up_offset)};
  require(a.limit > 0, "limit", "must be positive; got ", a.limit);
  require(std::isfinite(a.alpha), "alpha", "must be finite; got ", a.alpha);
  require(std::isfinite(a.up_offset), "up_offset", "must be finite; got ", a.up_offset);
  require(a.activation == 0 || (std::isinf(a.limit) && a.alpha == 1 && a.up_offset == 0),
          "activation", "only SwiGLU takes a limit, an alpha or an up_offset; got ", a.activation);
  require(activation.gated() || !a.interleaved, "interleaved",
          "needs a gated activation; got relu2");
  return activation;
}

Array check_bias(const std::optional<Tensor>& bias, const Weights& w, DType dtype,
                 const char* form) {
  if (bias) {
    require_dtype(*bias, {dtype, DType::kFloat32});
    require_shape(*bias, {w.experts, w.n}, form);
  }
  return Array(bias);
}

// Hands out pieces of the workspace, each at a multiple of 128 bytes from its start.
struct Arena {
  uintptr_t start;
  int64_t used = 0;

  template <class T>
  T* take(int64_t count) {
    const int64_t offset = used;
    used = round_up(used + count * static_cast<int64_t>(sizeof(T)), 128);
    return reinterpret_cast<T*>(start + offset);
  }
};

// `ops.moe_workspace_bytes` bounds what this takes.
void lay_out_workspace(LayerProblem& p, const Tensor& workspace, bool rounds_x) {
  require_dtype(workspace, {DType::kUInt8});
  require_dim(workspace, 1, "[bytes]");
  ExpertGemm &up = p.up, &down = p.down;
  const int64_t tokens = up.slots.tokens, slots = tokens * up.slots.rule.top_k,
                hidden = down.weights.n;
  Arena arena{reinterpret_cast<uintptr_t>(workspace.data)};
  if (p.router.experts > 0) {
    p.router.out = {arena.take<float>(tokens * p.router.experts), DType::kFloat32};
    up.slots.logits = static_cast<float*>(p.router.out.data);
  }
  up.table = {arena.take<int>(slots), arena.take<float>(slots), arena.take<int>(slots),
              arena.take<Group>(slots),
              arena.take<int>(std::max<int64_t>(ceil_div(hidden, expert_stage::kSliceRows), 2))};
  down.table = up.table, down.slots = up.slots;
  up.out_stride = down.weights.k, down.out_stride = round_up(hidden, 4);
  up.out = {arena.take<uint16_t>(slots * up.out_stride), up.dtype};
  down.x = static_cast<uint8_t*>(up.out.data);
  down.out = {arena.take<float>(slots * down.out_stride), DType::kFloat32};
  if (rounds_x) p.rounded_x = arena.take<uint16_t>(tokens * hidden);
  require(workspace.numel() >= arena.used, workspace.name, "must hold at least ", arena.used,
          " bytes, which ops.moe_workspace_bytes covers; got ", workspace.numel());
}

// Checks all but the layouts. `slots` has its routing, and `router` is empty if that is given.
LayerProblem check_layer(const Tensor& hidden, const WeightArguments& w13,
                         const WeightArguments& w2, SlotSource slots, const RouterProblem& router,
                         const LayerArguments& a) {
  LayerProblem p{};
  ExpertGemm &up = p.up, &down = p.down;
  p.router = router;
  up.dtype = down.dtype = hidden.dtype;
  up.activation = check_activation(a);
  const Weights &first = up.weights = w13.check(hidden.dtype),
                &second = down.weights = w2.check(hidden.dtype);
  const int parts = up.activation.gated() ? 2 : 1;
  require(first.k == hidden.size(-1) && first.n % parts == 0, w13.data.name, "shape must be ",
          parts == 2 ? "[E, 2I, H]" : "[E, I, H]", " with H = ", hidden.size(-1), "; got [",
          first.experts, ", ", first.n, ", ", first.k, "]");
  require(second.experts == first.experts && second.n == first.k && second.k == first.n / parts,
          w2.data.name, "shape must be [E, H, I] = [", first.experts, ", ", first.k, ", ",
          first.n / parts, "]; got [", second.experts, ", ", second.n, ", ", second.k, "]");
  up.bias = check_bias(a.w13_bias, first, hidden.dtype, "[E, rows of w13]");
  down.bias = check_bias(a.w2_bias, second, hidden.dtype, "[E, H]");
  p.rounds_intermediate = a.quantize_activations && second.format == WeightFormat::kFp8;
  const bool rounds_x = a.quantize_activations && first.format == WeightFormat::kFp8;
  require(!a.quantize_activations || rounds_x || p.rounds_intermediate, "quantize_activations",
          "True needs FP8 weights; others always multiply 16-bit activations");

  if (a.expert_map) {
    require_dtype(*a.expert_map, {DType::kInt32, DType::kInt64});
    require_dim(*a.expert_map, 1, "[all experts]");
    if (router.experts > 0)
      require_shape(*a.expert_map, {router.experts}, "[rows of router_weight]");
    slots.expert_map = Array(a.expert_map);
    slots.map_size =
        require_int(a.expert_map->numel(), a.expert_map->name, "the number of experts");
  } else {
    require(router.experts == 0 || router.experts == first.experts, "router_weight",
            "must have a row for each of the ", first.experts,
            " experts of w13, unless there is an expert_map; got ", router.experts);
  }
  slots.local_experts = first.experts;
  require_int(int64_t{slots.tokens} * slots.rule.top_k, hidden.name, "tokens times top_k");
  up.slots = slots;
  up.x = hidden.as<uint8_t>(), up.slots_per_x_row = Divisor(slots.rule.top_k);
  up.weight_on_input = down.weight_on_input = a.apply_router_weight_on_input;

  require_dtype(a.out, {hidden.dtype});
  require_shape(a.out, hidden.sizes, "that of hidden");
  p.out = down.layer_out = Array(a.out);
  lay_out_workspace(p, a.workspace, rounds_x);
  require_no_overlap(a.out, a.workspace);
  for (const Tensor* written : {&a.out, &a.workspace}) {
    require_no_overlap(*written, hidden, a.w13_bias, a.w2_bias, a.expert_map);
    w13.check_no_overlap(*written);
    w2.check_no_overlap(*written);
  }
  return p;
}

void check_layer_layout(const Tensor& hidden, const WeightArguments& w13, const WeightArguments& w2,
                        const LayerArguments& a) {
  require_contiguous(hidden);
  w13.check_layout();
  w2.check_layout();
  for (const auto* vector : {&a.w13_bias, &a.w2_bias, &a.expert_map})
    require_contiguous(*vector, 1);
  require_contiguous(a.workspace);
  require_contiguous(a.out, 1);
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

LayerProblem validate_fused_experts(const Tensor& hidden, const WeightArguments& w13,
                                    const WeightArguments& w2, const Tensor& weights,
                                    const Tensor& ids, const LayerArguments& options) {
  SlotSource slots;
  slots.tokens = check_hidden(hidden);
  require_dtype(ids, {DType::kInt32, DType::kInt64});
  require_dtype(weights, {DType::kFloat32, hidden.dtype});
  require(require_rows(ids, "[..., k]") == slots.tokens, ids.name,
          "shape must be [..., k], with a row for each of the ", slots.tokens, " tokens; got ",
          ids.sizes);
  require(ids.size(-1) >= 1 && ids.size(-1) <= kMostTopK, ids.name, "k must be from 1 to ",
          kMostTopK, "; got ", ids.size(-1));
  require_shape(weights, ids.sizes, "that of topk_ids");
  slots.rule.top_k = ids.size(-1), slots.ids = Array(ids), slots.weights = Array(weights);
  const LayerProblem problem = check_layer(hidden, w13, w2, slots, {}, options);
  for (const Tensor* written : {&options.out, &options.workspace})
    require_no_overlap(*written, weights, ids);

  check_layer_layout(hidden, w13, w2, options);
  require_contiguous(weights, 1);
  require_contiguous(ids, 1);
  return problem;
}

LayerProblem validate_fused_moe(const Tensor& hidden, const Tensor& router_weight,
                                const WeightArguments& w13, const WeightArguments& w2,
                                const RoutingArguments& routing, const LayerArguments& options) {
  const RouterProblem router = check_router(hidden, router_weight);
  SlotSource slots;
  slots.tokens = router.tokens, slots.rule = routing.check(router.experts, router_weight);
  const LayerProblem problem = check_layer(hidden, w13, w2, slots, router, options);
  for (const Tensor* written : {&options.out, &options.workspace}) {
    require_no_overlap(*written, router_weight);
    routing.check_no_overlap(*written);
  }

  check_layer_layout(hidden, w13, w2, options);
  require_contiguous(router_weight);
  routing.check_layout();
  return problem;
}

void run_layer(const LayerProblem& problem, const Stream& stream) {
  using Start = ExpertGemm::Start;
  ExpertGemm up = problem.up, down = problem.down;
  const int tokens = up.slots.tokens, slots = tokens * up.slots.rule.top_k;
  if (tokens == 0 || down.weights.n == 0) return;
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
  if (problem.rounds_intermediate) round_input(down, up.out.data, slots, stream);
  down_kernel.launch(down, down_schedule, stream);
  if (!one_token) launch_combine(down, problem.out, stream);
}

}  // namespace gmg
