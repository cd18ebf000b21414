#include "ops/moe/moe.h"

namespace gmg {
namespace {

Activation check_activation(const LayerOptions& a) {
  require(a.activation >= 0 && a.activation < int(Activation::Kind::kCount), "activation",
          "must be ", Activation::kNames, "; got ", a.activation);
  const Activation activation{static_cast<Activation::Kind>(a.activation), a.interleaved,
                              static_cast<float>(a.limit), static_cast<float>(a.alpha),
                              static_cast<float>(a.up_offset)};
  require(a.limit > 0, "limit", "must be positive; got ", a.limit);
  require(std::isfinite(a.alpha), "alpha", "must be finite; got ", a.alpha);
  require(std::isfinite(a.up_offset), "up_offset", "must be finite; got ", a.up_offset);
  require(a.activation == 0 || (std::isinf(a.limit) && a.alpha == 1 && a.up_offset == 0),
          "activation", "only SwiGLU takes a limit, an alpha or an up_offset; got ", a.activation);
  require(activation.gated() || !a.interleaved, "interleaved",
          "needs a gated activation; got one without a gate");
  return activation;
}

Array check_bias(const OptionalTensor& bias, const Operand& w, DType dtype, const char* form) {
  if (bias) {
    require_dtype(*bias, {dtype, DType::kFloat32});
    require_shape(*bias, {w.groups, w.rows}, form);
    require_contiguous(*bias, 1);
  }
  return Array(bias);
}

// Checks the inputs and the workspace. `router` is empty if `slots` has ids and weights.
LayerProblem check_layer(const Tensor& hidden, const WeightArguments& w13,
                         const WeightArguments& w2, SlotSource slots, const RouterProblem& router,
                         const LayerOptions& a) {
  LayerProblem p{};
  SkinnyGemm &up = p.up, &down = p.down;
  p.router = router;
  up.dtype = down.dtype = hidden.dtype;
  up.activation = check_activation(a);
  const Operand &first = up.weights = w13.check(hidden.dtype),
                &second = down.weights = w2.check(hidden.dtype);
  const int parts = up.activation.gated() ? 2 : 1;
  require(first.k == hidden.size(-1) && first.rows % parts == 0, w13.data.name, "shape must be ",
          parts == 2 ? "[E, 2I, H]" : "[E, I, H]", " with H = ", hidden.size(-1), "; got [",
          first.groups, ", ", first.rows, ", ", first.k, "]");
  require(second.groups == first.groups && second.rows == first.k && second.k == first.rows / parts,
          w2.data.name, "shape must be [E, H, I] = [", first.groups, ", ", first.k, ", ",
          first.rows / parts, "]; got [", second.groups, ", ", second.rows, ", ", second.k, "]");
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
    require_contiguous(*a.expert_map, 1);
    slots.expert_map = Array(a.expert_map);
    slots.map_size =
        require_int(a.expert_map->numel(), a.expert_map->name, "the number of experts");
  } else {
    require(router.experts == 0 || router.experts == first.groups, "router_weight",
            "must have a row for each of the ", first.groups,
            " experts of w13, unless there is an expert_map; got ", router.experts);
  }
  slots.local_experts = first.groups;
  require_int(int64_t{slots.tokens} * slots.rule.top_k, hidden.name, "tokens times top_k");
  up.slots = slots;
  up.x = hidden.as<uint8_t>(), up.slots_per_x_row = Divisor(slots.rule.top_k);
  up.weight_on_input = down.weight_on_input = a.apply_router_weight_on_input;

  p.batch = slots.tokens, p.workspace_bytes = -1;
  if (a.workspace) {
    require_dtype(*a.workspace, {DType::kUInt8});
    require_dim(*a.workspace, 1, "[bytes]");
    require_contiguous(*a.workspace);
    p.workspace = a.workspace->data, p.workspace_bytes = a.workspace->numel();
  }
  return p;
}

LayerProblem check_experts(const ExpertsArguments& a) {
  const Tensor &ids = a.ids, &weights = a.weights;
  SlotSource slots;
  slots.tokens = check_hidden(a.hidden);
  require_dtype(ids, {DType::kInt32, DType::kInt64});
  require_dtype(weights, {DType::kFloat32, a.hidden.dtype});
  require(require_rows(ids, "[..., k]") == slots.tokens, ids.name,
          "shape must be [..., k], with a row for each of the ", slots.tokens, " tokens; got ",
          ids.sizes);
  require(ids.size(-1) >= 1 && ids.size(-1) <= kMaxTopK, ids.name, "k must be from 1 to ", kMaxTopK,
          "; got ", ids.size(-1));
  require_shape(weights, ids.sizes, "that of topk_ids");
  require_contiguous(weights, 1), require_contiguous(ids, 1);
  slots.rule.top_k = ids.size(-1), slots.ids = Array(ids), slots.weights = Array(weights);
  return check_layer(a.hidden, a.w13, a.w2, slots, {}, a.options);
}

Array check_like_hidden(const Tensor& tensor, const Tensor& hidden, int64_t alignment) {
  require_dtype(tensor, {hidden.dtype});
  require_shape(tensor, hidden.sizes, "that of hidden");
  require_contiguous(tensor, alignment);
  return Array(tensor);
}

void check_preactivation(const Tensor& preactivation, LayerProblem& p) {
  require_dtype(preactivation, {p.up.dtype});
  require_shape(preactivation, {p.slots(), p.up.weights.rows}, "[slots, rows of w13]");
  require_contiguous(preactivation);
  p.preactivation = preactivation.data;
}

void require_bytes(const LayerProblem& p, int64_t bytes) {
  require(p.workspace_bytes >= bytes, "workspace", "must hold at least ", bytes, " bytes; got ",
          p.workspace_bytes);
}

Array check_gradient(const OptionalTensor& gradient, const OptionalTensor& input,
                     bool is_weight = false) {
  if (!gradient) return {};
  require(input && size_of(input->dtype) > 1, gradient->name,
          "must be None where its input is absent or quantised; got a tensor");
  require_dtype(*gradient, {input->dtype});
  require_shape(*gradient, input->sizes, "that of its input");
  if (!is_weight) require_contiguous(*gradient, 1);
  return Array(gradient);
}

WeightGradient weight_gradient(const OptionalTensor& gradient, const Tensor& weight) {
  if (!gradient) return {};
  check_gradient(gradient, weight, true);
  const int64_t sizes[] = {gradient->size(0), gradient->size(2), gradient->size(1)},
                strides[] = {gradient->stride(0), gradient->stride(2), gradient->stride(1)};
  Tensor turned = *gradient;
  turned.sizes = sizes, turned.strides = strides;
  const bool transposed = !gradient->is_contiguous() && turned.is_contiguous();
  require_contiguous(transposed ? turned : *gradient);
  return {Array(*gradient), transposed};
}

}  // namespace

LayerProblem validate_fused_experts(const ExpertsArguments& a, const Tensor& out) {
  LayerProblem p = check_experts(a);
  p.out = check_like_hidden(out, a.hidden, 1);
  return p;
}

LayerProblem validate_fused_moe(const Tensor& hidden, const Tensor& router_weight,
                                const WeightArguments& w13, const WeightArguments& w2,
                                const RoutingArguments& routing, const LayerOptions& options,
                                const Tensor& out) {
  const RouterProblem router = check_router(hidden, router_weight);
  SlotSource slots;
  slots.tokens = router.tokens, slots.rule = routing.check(router.experts, router_weight);
  LayerProblem p = check_layer(hidden, w13, w2, slots, router, options);
  p.out = check_like_hidden(out, hidden, 1);
  return p;
}

LayerProblem validate_saving_layer(const ExpertsArguments& a, const Tensor& out,
                                   const Tensor& preactivation) {
  LayerProblem p = validate_fused_experts(a, out);
  check_preactivation(preactivation, p);
  // Prefill takes such a batch whole. That also covers the sorted copy that decode makes.
  require_bytes(p, saving_workspace_bytes(p.batch, p.up.slots.rule.top_k, p.up.weights.k,
                                          p.down.weights.k, p.up.weights.groups));
  return p;
}

BackwardProblem validate_backward(const Tensor& gradient, const Tensor& preactivation,
                                  const ExpertsArguments& a, const GradientArguments& g) {
  LayerProblem p = check_experts(a);
  check_like_hidden(gradient, a.hidden, kAlignment);
  check_preactivation(preactivation, p);
  const Operand &first = p.up.weights, &second = p.down.weights;
  require_bytes(p, backward_workspace_bytes(
                       p.batch, p.up.slots.rule.top_k, first.k, second.k, first.rows, first.groups,
                       first.spec.is_quantized() || second.spec.is_quantized()));
  return {p,
          gradient.data,
          check_gradient(g.hidden, a.hidden),
          check_gradient(g.weights, a.weights),
          check_gradient(g.w13_bias, a.options.w13_bias),
          check_gradient(g.w2_bias, a.options.w2_bias),
          weight_gradient(g.w13, a.w13.data),
          weight_gradient(g.w2, a.w2.data)};
}

}  // namespace gmg
