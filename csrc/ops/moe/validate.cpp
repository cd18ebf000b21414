#include "ops/moe/moe.h"

namespace gmg {
namespace {

Activation check_activation(const LayerOptions& a) {
  require(a.activation >= 0 && a.activation < int(Activation::Kind::kCount), "activation",
          "must be ", Activation::kNames, "; got ", a.activation);
  const auto activation = Activation::of(static_cast<Activation::Kind>(a.activation), a.interleaved,
                                         a.limit, a.alpha, a.up_offset);
  require(a.limit > 0, "limit", "must be positive; got ", a.limit);
  require(std::isfinite(activation.alpha), "alpha", "must be finite; got ", a.alpha);
  require(std::isfinite(activation.up_offset), "up_offset", "must be finite; got ", a.up_offset);
  require(activation.takes_limit() || std::isinf(a.limit), "activation",
          "only SwiGLU, situ and swiglustep take a limit; got ", a.activation);
  require(activation.takes_alpha() || a.alpha == 1, "activation",
          "only SwiGLU and situ take an alpha; got ", a.activation);
  require(activation.takes_up_offset() || a.up_offset == 0, "activation",
          "only SwiGLU takes an up_offset; got ", a.activation);
  if (activation.kind == Activation::Kind::kSitu) {
    const auto divides = [](double bound) { return bound >= 1e-30 && bound <= 1e30; };
    require(divides(a.alpha), "alpha", "situ's beta must be from 1e-30 to 1e30; got ", a.alpha);
    require(divides(a.limit) || std::isinf(a.limit), "limit",
            "situ's linear_beta must be from 1e-30 to 1e30, or infinite; got ", a.limit);
  }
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

// The layer's input, with the 16-bit type that the layer computes in.
struct Input {
  const Tensor& hidden;
  DType dtype;
  Operand x;
  bool prefills_always = false;  // whatever the batch, if the weights allow
};

Operand contiguous_copy(Operand w, const Tensor& given) {
  w.data = nullptr, w.k_major = true, w.k_stride = size_of(given.dtype);
  w.row_stride = w.row_bytes(), w.group_stride = w.rows * w.row_stride;
  return w;
}

// The stride from row to row of `scale` [..., columns], with its axes from `first` on as one.
int64_t row_stride_of(const Tensor& scale, int first) {
  int64_t stride = 0, rows = 1;
  bool even = true;
  for (int axis = scale.dim() - 2; axis >= first; rows *= scale.size(axis--)) {
    if (rows == 1) stride = scale.size(axis) > 1 ? scale.stride(axis) : 0;
    even &= scale.size(axis) == 1 || scale.stride(axis) == stride * rows;
  }
  require_layout((even && stride < 1 << 30) || scale.numel() == 0, scale,
                 "its rows must be evenly spaced");
  return stride;
}

// With a `scale`, `hidden` is in FP8 and `out` tells the type.
Input check_input(const Tensor& hidden, const OptionalTensor& scale, const Tensor& out,
                  bool masked = false) {
  require(scale || hidden.dtype != DType::kE4M3, "hidden_scale",
          "must be a tensor where hidden is ", hidden.dtype, "; got None");
  if (scale) {
    require(hidden.dtype == DType::kE4M3, hidden.name, "dtype must be ", DType::kE4M3,
            " where there is a hidden_scale; got ", hidden.dtype);
    require_dtype(out, {DType::kBFloat16, DType::kFloat16});
    require_contiguous(hidden);
  }
  const int tokens = scale ? require_rows(hidden, "[..., H]") : check_hidden(hidden),
            k = require_int(hidden.size(-1), hidden.name, "H");
  Operand x = Operand::matrix(hidden.data, hidden.dtype, masked ? hidden.size(1) : tokens, k, k);
  if (masked) x.groups = hidden.size(0), x.group_stride = x.rows * x.row_stride;
  if (!scale) return {hidden, hidden.dtype, x, masked};
  require_dtype(*scale, {DType::kFloat32});
  const bool by_row = scale->dim() > 0 && scale->size(-1) == 1;
  require_shape_like(*scale, hidden, by_row ? 1 : ceil_div(k, kFp8Block),
                     "[..., 1] or [..., ceil(H / 128)]");
  require_aligned(*scale, 4);
  x.set_block_scales(scale->data, masked ? scale->stride(0) : 0, row_stride_of(*scale, masked),
                     by_row ? 0 : scale->stride(-1));
  return {hidden, out.dtype, x, masked};
}

struct Weights {
  Operand w13, w2;
  const char* unaligned;  // as in LayerProblem
};

// `experts` and `width` are the letters for the two sizes.
Weights check_weights(const Input& input, const WeightArguments& w13, const WeightArguments& w2,
                      const Activation& activation, char experts, char width) {
  const Operand first = w13.check(input.dtype), second = w2.check(input.dtype);
  const int parts = activation.gated() ? 2 : 1;
  require(first.k == input.x.k && first.rows % parts == 0 && (experts != '1' || first.groups == 1),
          w13.data.name, "shape must be [", experts, parts == 2 ? ", 2" : ", ", width,
          ", H] with H = ", input.x.k, "; got [", first.groups, ", ", first.rows, ", ", first.k,
          "]");
  require(second.groups == first.groups && second.rows == first.k && second.k == first.rows / parts,
          w2.data.name, "shape must be [", experts, ", H, ", width, "] = [", first.groups, ", ",
          first.k, ", ", first.rows / parts, "]; got [", second.groups, ", ", second.rows, ", ",
          second.k, "]");
  // A view must not change the path, and with it the bits.
  Weights weights{first, second};
  const auto check_layout = [&](const Tensor& given, const Operand& w) {
    const auto suits = [](const Operand& of) {
      return of.has_aligned_lines(of.spec.bits == 4 ? 8 : 16) &&
             (of.line_stride() > 0 || of.rows < 2);
    };
    if (suits(w) || !suits(contiguous_copy(w, given)) || given.numel() == 0) return;
    require_layout(!input.prefills_always, given, kUnalignedRows);
    weights.unaligned = given.name;
  };
  check_layout(w13.data, first), check_layout(w2.data, second);
  return weights;
}

std::optional<SharedExpert> check_shared(const Input& input, const BlockArguments& a,
                                         const LayerProblem& p) {
  if (!a.w13 && !a.w13_scale && !a.w13_row_scale && !a.w2 && !a.w2_scale && !a.w2_row_scale &&
      !a.gate)
    return {};
  require(a.w13 && a.w2, a.w13 ? "shared_w2" : "shared_w13",
          "must be a tensor where there is a shared expert; got None");
  const auto [w13, w2, unaligned] =
      check_weights(input, {*a.w13, a.w13_scale, a.w13_row_scale},
                    {*a.w2, a.w2_scale, a.w2_row_scale}, p.up.activation, '1', 'S');
  // A view must not keep it from joining the routed experts, where its contiguous copy would.
  const auto check_layout = [](const Tensor& given, const Operand& own, const Operand& routed) {
    require_layout(routed.matches(own) || !routed.matches(contiguous_copy(own, given)) ||
                       own.rows < 2 || own.row_bytes() <= 2,
                   given, "must be contiguous and aligned, as the routed experts are");
  };
  check_layout(*a.w13, w13, p.up.weights), check_layout(*a.w2, w2, p.down.weights);
  if (a.gate) {
    require_dtype(*a.gate, {input.dtype, DType::kFloat32});
    require_shape(*a.gate, {input.x.k}, "[H]");
    require_contiguous(*a.gate);
  }
  return SharedExpert{w13, w2, Array(a.gate), nullptr, unaligned};
}

// `suffix` is that of the weight `w`.
Adapter check_adapter(const OptionalTensor& a, const OptionalTensor& b, double scale,
                      const Operand& w, DType dtype, const char* suffix) {
  if (!a && !b) return {};
  require(a && b, concat(a ? "lora_b" : "lora_a", suffix).c_str(), "must be a tensor where ",
          (a ? a : b)->name, " is one; got None");
  require_dtype(*a, {dtype}), require_dtype(*b, {dtype});
  require_dim(*a, 3, "[E, rank, columns of its weight]");
  const int64_t rank = a->size(1);
  require(rank >= 1 && rank <= kMaxRank && rank % kRankStep == 0, a->name,
          "the rank must be a multiple of ", kRankStep, " up to ", kMaxRank, "; got ", rank);
  require_shape(*a, {w.groups, rank, w.k}, "[E, rank, columns of its weight]");
  require_shape(*b, {w.groups, w.rows, rank}, "[E, rows of its weight, rank]");
  require(std::isfinite(float(scale)), "lora_scale", "must be finite; got ", scale);
  require_contiguous(*a), require_contiguous(*b);
  return {Operand::of(*a, 1, 2), Operand::of(*b, 1, 2), float(scale)};
}

void check_adapters(const AdapterArguments& a, LayerProblem& p) {
  p.up_adapter = check_adapter(a.a13, a.b13, a.scale, p.up.weights, p.up.dtype, "13");
  p.down_adapter = check_adapter(a.a2, a.b2, a.scale, p.down.weights, p.up.dtype, "2");
  if (p.rank() == 0) return;
  require(p.quantizes != true, "quantize_activations", "must not be True with lora; got True");
  require(!p.batch_invariant, "batch_invariant", "must be False with lora; got True");
  require(!p.x.spec.is_quantized(), "hidden_scale", "must be None with lora; got a tensor");
  p.quantizes = false;
}

// Checks the inputs and the workspace. `router` is empty if `slots` has ids and weights.
LayerProblem check_layer(Input input, const WeightArguments& w13, const WeightArguments& w2,
                         SlotSource slots, const RouterProblem& router, const LayerOptions& a,
                         const BlockArguments& block) {
  LayerProblem p{};
  SkinnyGemm &up = p.up, &down = p.down;
  const Operand &first = up.weights, &second = down.weights;
  input.prefills_always |= block.batch_invariant || block.lora.a13 || block.lora.a2;
  p.router = router, p.x = input.x;
  p.batch_invariant = p.router.batch_invariant = up.batch_invariant = down.batch_invariant =
      block.batch_invariant;
  up.dtype = down.dtype = input.dtype;
  up.activation = check_activation(a);
  const Weights weights = check_weights(input, w13, w2, up.activation, 'E', 'I');
  up.weights = weights.w13, down.weights = weights.w2, p.unaligned = weights.unaligned;
  p.shared = check_shared(input, block, p);
  up.bias = check_bias(a.w13_bias, first, input.dtype, "[E, rows of w13]");
  down.bias = check_bias(a.w2_bias, second, input.dtype, "[E, H]");
  p.quantizes = a.quantize_activations;
  require(p.quantizes != true || first.spec.allows_fp8_x() || second.spec.allows_fp8_x(),
          "quantize_activations", "True needs ", kFormatsForFp8X,
          " weights; others always multiply 16-bit activations");
  check_adapters(block.lora, p);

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
  require_int(int64_t{slots.tokens} * (slots.rule.top_k + p.shared.has_value()), input.hidden.name,
              "tokens times top_k");
  up.slots = slots;
  up.x = input.x.data;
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

LayerProblem check_experts(const ExpertsArguments& a, const Input& input,
                           const BlockArguments& block = {}) {
  const Tensor &ids = a.ids, &weights = a.weights;
  SlotSource slots;
  slots.tokens = input.x.rows;
  require_dtype(ids, {DType::kInt32, DType::kInt64});
  require_dtype(weights, {DType::kFloat32, input.dtype});
  require(require_rows(ids, "[..., k]") == slots.tokens, ids.name,
          "shape must be [..., k], with a row for each of the ", slots.tokens, " tokens; got ",
          ids.sizes);
  require(ids.size(-1) >= 1 && ids.size(-1) <= kMaxTopK, ids.name, "k must be from 1 to ", kMaxTopK,
          "; got ", ids.size(-1));
  require_shape(weights, ids.sizes, "that of topk_ids");
  require_contiguous(weights, 1), require_contiguous(ids, 1);
  slots.rule.top_k = ids.size(-1), slots.ids = Array(ids), slots.weights = Array(weights);
  return check_layer(input, a.w13, a.w2, slots, {}, a.options, block);
}

Array check_like_hidden(const Tensor& tensor, const Input& input, int64_t alignment) {
  require_dtype(tensor, {input.dtype});
  require_shape(tensor, input.hidden.sizes, "that of hidden");
  require_contiguous(tensor, alignment);
  return Array(tensor);
}

void* check_preactivation(const Tensor& preactivation, const LayerProblem& p) {
  require_dtype(preactivation, {p.up.dtype});
  require_shape(preactivation, {p.slots(), p.up.weights.rows}, "[slots, rows of w13]");
  require_contiguous(preactivation);
  return preactivation.data;
}

void* check_projections(const OptionalTensor& projections, const LayerProblem& p) {
  if (p.ranks() == 0) return nullptr;
  require(projections.has_value(), "projections", "must be a tensor with lora; got None");
  require_dtype(*projections, {p.up.dtype});
  require_shape(*projections, {p.slots(), p.ranks()}, "[slots, both ranks]");
  require_contiguous(*projections);
  return projections->data;
}

void require_bytes(const LayerProblem& p, int64_t bytes) {
  require(p.workspace_bytes >= bytes, "workspace", "must hold at least ", bytes, " bytes; got ",
          p.workspace_bytes);
}

// A weight's gradient may be FP32.
Array check_gradient(const OptionalTensor& gradient, const OptionalTensor& input,
                     bool is_weight = false) {
  if (!gradient) return {};
  require(input && size_of(input->dtype) > 1 && input->dtype != DType::kInt32, gradient->name,
          "must be None where its input is absent or quantised; got a tensor");
  require_dtype(*gradient, {input->dtype, is_weight ? DType::kFloat32 : input->dtype});
  require_shape(*gradient, input->sizes, "that of its input");
  if (!is_weight) require_contiguous(*gradient, 1);
  return Array(gradient);
}

Array adapter_gradient(const OptionalTensor& gradient, const OptionalTensor& matrices) {
  const Array checked = check_gradient(gradient, matrices, true);
  return require_contiguous(gradient, 1), checked;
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

LayerProblem validate_fused_experts(const ExpertsArguments& a, const Tensor& out,
                                    const BlockArguments& block,
                                    const OptionalTensor& hidden_scale) {
  const Input input = check_input(a.hidden, hidden_scale, out);
  LayerProblem p = check_experts(a, input, block);
  p.out = check_like_hidden(out, input, 1);
  return p;
}

LayerProblem validate_fused_moe(const Tensor& hidden, const Tensor& router_weight,
                                const WeightArguments& w13, const WeightArguments& w2,
                                const RoutingArguments& routing, const LayerOptions& options,
                                const Tensor& out, const BlockArguments& block) {
  const RouterProblem router = check_router(hidden, router_weight);
  const Input input = check_input(hidden, {}, out);
  SlotSource slots;
  slots.tokens = router.tokens, slots.rule = routing.check(router.experts, router_weight);
  LayerProblem p = check_layer(input, w13, w2, slots, router, options, block);
  p.out = check_like_hidden(out, input, 1);
  return p;
}

LayerProblem validate_masked_experts(const Tensor& hidden, const WeightArguments& w13,
                                     const WeightArguments& w2, const Tensor& counts,
                                     const LayerOptions& options, const Tensor& out,
                                     bool batch_invariant, const OptionalTensor& hidden_scale) {
  require_dim(hidden, 3, "[E, rows, H]");
  const Input input = check_input(hidden, hidden_scale, out, true);
  require(!options.apply_router_weight_on_input, "apply_router_weight_on_input",
          "must be False, since a masked layout has no routing weights; got True");
  require(!options.expert_map, "expert_map",
          "must be None, since a masked layout has no ids; got a tensor");
  const SlotSource slots{.rule = {.top_k = 1}, .tokens = input.x.groups * input.x.rows};
  LayerProblem p =
      check_layer(input, w13, w2, slots, {}, options, {.batch_invariant = batch_invariant});
  const int experts = p.up.weights.groups;
  require(hidden.size(0) == experts, hidden.name, "must have the weights' E = ", experts,
          " experts; got shape ", hidden.sizes);
  require_dtype(counts, {DType::kInt32, DType::kInt64});
  require_shape(counts, {experts}, "[E]");
  require_contiguous(counts, 1);
  p.masked = true, p.live = {Array(counts), experts};
  p.out = check_like_hidden(out, input, kAlignment);
  return p;
}

LayerProblem validate_saving_layer(const ExpertsArguments& a, const Tensor& out,
                                   const Tensor& preactivation, const BlockArguments& block,
                                   const OptionalTensor& shared_preactivation,
                                   const OptionalTensor& projections) {
  LayerProblem p = validate_fused_experts(a, out, block, {});
  // Prefill takes such a batch whole. That also covers the sorted copy that decode makes.
  const auto check = [](const LayerProblem& pass, const Tensor& saved) {
    require_bytes(pass, saving_workspace_bytes(pass.batch, pass.up.slots.places(), pass.x.k,
                                               pass.down.weights.k, pass.up.weights.groups));
    return check_preactivation(saved, pass);
  };
  p.preactivation = check(p, preactivation), p.projections = check_projections(projections, p);
  require(p.shared.has_value() == shared_preactivation.has_value(), "shared_preactivation",
          "must be a tensor exactly where there is a shared expert");
  if (p.shared) p.shared->preactivation = check(shared_expert_alone(p), *shared_preactivation);
  return p;
}

BackwardProblem validate_backward(const Tensor& gradient, const Tensor& preactivation,
                                  const ExpertsArguments& a, const GradientArguments& g,
                                  const AdapterArguments& lora, bool fp8,
                                  const OptionalTensor& projections) {
  const Input input = check_input(a.hidden, {}, gradient);
  LayerProblem p = check_experts(a, input, {.lora = lora});
  check_like_hidden(gradient, input, kAlignment);
  p.preactivation = check_preactivation(preactivation, p);
  p.projections = check_projections(projections, p);
  const BackwardProblem backward{p,
                                 gradient.data,
                                 check_gradient(g.hidden, a.hidden),
                                 check_gradient(g.weights, a.weights),
                                 check_gradient(g.w13_bias, a.options.w13_bias),
                                 check_gradient(g.w2_bias, a.options.w2_bias),
                                 weight_gradient(g.w13, a.w13.data),
                                 weight_gradient(g.w2, a.w2.data),
                                 adapter_gradient(g.a13, lora.a13),
                                 adapter_gradient(g.b13, lora.b13),
                                 adapter_gradient(g.a2, lora.a2),
                                 adapter_gradient(g.b2, lora.b2),
                                 fp8};
  const BackwardSizes sizes = sizes_of(backward);
  require(!fp8 || (!sizes.quantized && sizes.ranks == 0), "fp8",
          "needs 16-bit weights without adapters");
  if (fp8) require_int(sizes.slots + kFp8Block * sizes.experts, "hidden", "the padded slots");
  require_bytes(p, backward_workspace_bytes(sizes));
  return backward;
}

}  // namespace gmg
