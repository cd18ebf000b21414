#include "ops/moe/validate.h"

#include <algorithm>
#include <cmath>

#include "common/check.h"
#include "kernels/overflow.h"
#include "ops/moe/decode.h"
#include "ops/moe/prefill.h"

namespace gmg {
namespace {

Activation check_activation(const LayerOptions& a) {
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

// Checks all inputs but for their layouts. `router` is empty if `slots` has ids and weights.
LayerProblem check_layer(const Tensor& hidden, const WeightArguments& w13,
                         const WeightArguments& w2, SlotSource slots, const RouterProblem& router,
                         const LayerOptions& a) {
  LayerProblem p{};
  SkinnyGemm &up = p.up, &down = p.down;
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
  p.quantizes = a.quantize_activations;
  require(p.quantizes != true || p.rounds(first) || p.rounds(second), "quantize_activations",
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

  p.batch = slots.tokens;
  return p;
}

void check_result(LayerProblem& p, const Tensor& hidden, const Tensor& workspace,
                  const Tensor& out) {
  require_dtype(out, {hidden.dtype});
  require_shape(out, hidden.sizes, "that of hidden");
  require_workspace(workspace);
  require_no_overlap(out, workspace);
  p.out = Array(out), p.workspace = workspace.data;
}

void check_layer_overlap(const Tensor& written, const Tensor& hidden, const WeightArguments& w13,
                         const WeightArguments& w2, const LayerOptions& a) {
  require_no_overlap(written, hidden, a.w13_bias, a.w2_bias, a.expert_map);
  w13.check_no_overlap(written);
  w2.check_no_overlap(written);
}

void check_layer_layout(const Tensor& hidden, const WeightArguments& w13, const WeightArguments& w2,
                        const LayerOptions& a) {
  require_contiguous(hidden);
  w13.check_layout();
  w2.check_layout();
  for (const auto* vector : {&a.w13_bias, &a.w2_bias, &a.expert_map})
    require_contiguous(*vector, 1);
}

// Chooses the path, and cuts the batch evenly into chunks that the workspace holds.
void plan_chunks(LayerProblem& p, const Tensor& workspace) {
  constexpr int kMinChunk = 256;
  const GpuSpec& gpu = gpu_of(workspace.device);
  p.prefill = prefers_prefill(p, gpu);
  p.in_fp8 = p.prefill && multiplies_in_fp8(p, gpu);
  for (int most = p.prefill ? kPrefillChunk : kDecodeChunk;; most /= 2) {
    // Multiples of eight tokens keep each chunk's rows as aligned as the first's.
    p.chunk = p.batch <= most
                  ? p.batch
                  : round_up(ceil_div(int64_t{p.batch}, ceil_div(int64_t{p.batch}, most)), 8);
    const int64_t bytes = (p.prefill ? prefill_bytes : decode_bytes)(p, p.chunk);
    if (workspace.numel() >= bytes) return;
    require(most > kMinChunk, workspace.name, "must hold at least ", bytes,
            " bytes, which ops.moe_workspace_bytes covers; got ", workspace.numel());
  }
}

Array offset(const Array& array, int64_t elements) {
  return {array.data ? static_cast<char*>(array.data) + elements * size_of(array.dtype) : nullptr,
          array.dtype};
}

LayerProblem chunk_of(LayerProblem p, int64_t first) {
  SlotSource& slots = p.up.slots;
  const int64_t values = first * p.up.weights.k, places = first * slots.rule.top_k;
  slots.tokens = std::min<int64_t>(p.chunk, p.batch - first);
  slots.ids = offset(slots.ids, places), slots.weights = offset(slots.weights, places);
  p.up.x += 2 * values, p.out = offset(p.out, values);
  p.router.x = p.up.x, p.router.tokens = slots.tokens, p.router.batch = p.batch;
  return p;
}

void run_chunk(const LayerProblem& p, const Stream& stream) {
  const SlotSource slots = (p.prefill ? run_prefill : run_decode)(p, stream);
  if (p.up.dtype != DType::kFloat16) return;
  SkinnyGemm up = p.up;
  up.slots = slots;
  launch_overflow_repair(up, p.down, p.out, stream);
}

}  // namespace

void require_workspace(const Tensor& workspace) {
  require_dtype(workspace, {DType::kUInt8});
  require_dim(workspace, 1, "[bytes]");
}

LayerProblem ExpertsArguments::check() const {
  SlotSource slots;
  slots.tokens = check_hidden(hidden);
  require_dtype(ids, {DType::kInt32, DType::kInt64});
  require_dtype(weights, {DType::kFloat32, hidden.dtype});
  require(require_rows(ids, "[..., k]") == slots.tokens, ids.name,
          "shape must be [..., k], with a row for each of the ", slots.tokens, " tokens; got ",
          ids.sizes);
  require(ids.size(-1) >= 1 && ids.size(-1) <= kMaxTopK, ids.name, "k must be from 1 to ", kMaxTopK,
          "; got ", ids.size(-1));
  require_shape(weights, ids.sizes, "that of topk_ids");
  slots.rule.top_k = ids.size(-1), slots.ids = Array(ids), slots.weights = Array(weights);
  return check_layer(hidden, w13, w2, slots, {}, options);
}

LayerProblem ExpertsArguments::check(const Tensor& workspace, const Tensor& out) const {
  LayerProblem problem = check();
  check_result(problem, hidden, workspace, out);
  plan_chunks(problem, workspace);
  check_no_overlap(out);
  check_no_overlap(workspace);
  return problem;
}

void ExpertsArguments::check_no_overlap(const Tensor& written) const {
  check_layer_overlap(written, hidden, w13, w2, options);
  require_no_overlap(written, weights, ids);
}

void ExpertsArguments::check_layout() const {
  check_layer_layout(hidden, w13, w2, options);
  require_contiguous(weights, 1);
  require_contiguous(ids, 1);
}

LayerProblem validate_fused_experts(const ExpertsArguments& arguments, const Tensor& workspace,
                                    const Tensor& out) {
  const LayerProblem problem = arguments.check(workspace, out);
  arguments.check_layout();
  require_contiguous(workspace);
  require_contiguous(out, 1);
  return problem;
}

template <bool Runs>
LayerProblem validate_fused_moe(const Tensor& hidden, const Tensor& router_weight,
                                const WeightArguments& w13, const WeightArguments& w2,
                                const RoutingArguments& routing, const LayerOptions& options,
                                const Tensor& workspace, const Tensor& out) {
  const RouterProblem router = check_router(hidden, router_weight);
  SlotSource slots;
  slots.tokens = router.tokens, slots.rule = routing.check(router.experts, router_weight);
  LayerProblem problem = check_layer(hidden, w13, w2, slots, router, options);
  check_result(problem, hidden, workspace, out);
  if (Runs) plan_chunks(problem, workspace);
  for (const Tensor* written : {&out, &workspace}) {
    check_layer_overlap(*written, hidden, w13, w2, options);
    require_no_overlap(*written, router_weight);
    routing.check_no_overlap(*written);
  }

  check_layer_layout(hidden, w13, w2, options);
  require_contiguous(router_weight);
  routing.check_layout();
  require_contiguous(workspace);
  require_contiguous(out, 1);
  return problem;
}

template decltype(validate_fused_moe<true>) validate_fused_moe<true>;
template decltype(validate_fused_moe<false>) validate_fused_moe<false>;

void run_layer(const LayerProblem& p, const Stream& stream) {
  if (p.batch == 0 || p.down.weights.n == 0) return;
  if (p.chunk == p.batch) return run_chunk(p, stream);
  for (int64_t first = 0; first < p.batch; first += p.chunk) run_chunk(chunk_of(p, first), stream);
}

}  // namespace gmg
