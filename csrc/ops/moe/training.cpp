#include "ops/moe/training.h"

#include "common/check.h"
#include "kernels/quantize.h"
#include "ops/gemm/group_gemm.h"
#include "ops/moe/decode.h"
#include "ops/moe/prefill.h"

namespace gmg {
namespace {

void check_preactivation(const Tensor& preactivation, const LayerProblem& p) {
  require_dtype(preactivation, {p.up.dtype});
  require_shape(preactivation, {int64_t{p.batch} * p.up.slots.rule.top_k, p.up.weights.n},
                "[slots, rows of w13]");
}

void require_bytes(const Tensor& workspace, int64_t bytes) {
  require(workspace.numel() >= bytes, workspace.name, "must hold at least ", bytes, " bytes; got ",
          workspace.numel());
}

void check_gradient(const std::optional<Tensor>& gradient, const std::optional<Tensor>& input) {
  if (!gradient) return;
  require(input && size_of(input->dtype) > 1, gradient->name,
          "must be None where its input is absent or quantised; got a tensor");
  require_dtype(*gradient, {input->dtype});
  require_shape(*gradient, input->sizes, "that of its input");
}

WeightGradient weight_gradient(const std::optional<Tensor>& gradient) {
  if (!gradient) return {};
  const int64_t sizes[] = {gradient->size(0), gradient->size(2), gradient->size(1)},
                strides[] = {gradient->stride(0), gradient->stride(2), gradient->stride(1)};
  Tensor turned = *gradient;
  turned.sizes = sizes, turned.strides = strides;
  const bool transposed = !gradient->is_contiguous() && turned.is_contiguous();
  require_contiguous(transposed ? turned : *gradient);
  return {Array(*gradient), transposed};
}

}  // namespace

int64_t saving_workspace_bytes(int64_t tokens, int64_t top_k, int64_t hidden, int64_t intermediate,
                               int experts) {
  // No layer takes more than one whose FP8 weights lack block scales, and which quantises.
  LayerProblem p{};
  p.quantizes = true, p.up.slots.rule.top_k = top_k;
  Weights &first = p.up.weights, &second = p.down.weights;
  first.format = second.format = WeightFormat::kFp8, first.experts = experts;
  first.k = second.n = hidden, second.k = intermediate;
  int64_t bytes = decode_bytes(p, std::min<int64_t>(tokens, kDecodeChunk));
  for (const bool in_fp8 : {false, true})
    p.in_fp8 = in_fp8, bytes = std::max(bytes, prefill_bytes(p, tokens));
  return bytes;
}

LayerProblem validate_saving_layer(const ExpertsArguments& a, const Tensor& workspace,
                                   const Tensor& out, const Tensor& preactivation) {
  LayerProblem p = a.check(workspace, out);
  check_preactivation(preactivation, p);
  // The path for many tokens takes the batch whole. That also covers the other's sorted copy.
  require_bytes(workspace, prefill_bytes(p, p.batch));
  a.check_no_overlap(preactivation);
  require_no_overlap(preactivation, workspace, out);
  a.check_layout();
  require_contiguous(workspace);
  require_contiguous(out, 1);
  require_contiguous(preactivation);
  p.preactivation = preactivation.data;
  if (p.prefill) p.chunk = p.batch;
  return p;
}

void run_saving_layer(const LayerProblem& p, const Stream& stream) {
  run_layer(p, stream);
  if (p.prefill || !p.preactivation || p.up.weights.experts == 0) return;
  // The kernels for few tokens have no sorted rows, so a GEMM of its own works them out again.
  const Weights& w = p.up.weights;
  const int slots = p.batch * p.up.slots.rule.top_k;
  Arena arena(p.workspace);
  const SortedRows rows = take_sorted_rows(arena, slots, w.experts);
  uint8_t* x = arena.take<uint8_t>(int64_t{slots} * w.k * 2);
  launch_sort(p.up.slots, rows, false, stream);
  launch_gather({p.up.x, x, rows.token, rows.ends + w.experts - 1, slots, w.k, w.k}, stream);
  if (p.rounds(w)) round_through_fp8({x, x, p.up.dtype, slots, w.k, w.activation_block()}, stream);
  SkinnyGemm gemm{};
  gemm.weights = w, gemm.dtype = p.up.dtype, gemm.x = x;
  gemm.out = {p.preactivation, p.up.dtype}, gemm.out_stride = w.n;
  gemm.source = RowSource::kCounts, gemm.rows = slots, gemm.counts = {rows.counts, DType::kInt32};
  run_group_gemm(gemm, stream);
}

BackwardProblem validate_backward(const Tensor& gradient, const Tensor& preactivation,
                                  const ExpertsArguments& a, const Tensor& workspace,
                                  const GradientArguments& g) {
  LayerProblem p = a.check();
  require_dtype(gradient, {a.hidden.dtype});
  require_shape(gradient, a.hidden.sizes, "that of hidden");
  check_preactivation(preactivation, p);
  check_gradient(g.hidden, a.hidden);
  check_gradient(g.w13, a.w13.data);
  check_gradient(g.w2, a.w2.data);
  check_gradient(g.weights, a.weights);
  check_gradient(g.w13_bias, a.options.w13_bias);
  check_gradient(g.w2_bias, a.options.w2_bias);
  const Weights &first = p.up.weights, &second = p.down.weights;
  require_workspace(workspace);
  require_bytes(workspace, backward_workspace_bytes(p.batch, p.up.slots.rule.top_k, first.k,
                                                    second.k, first.n, first.experts,
                                                    first.is_quantized() || second.is_quantized()));
  const std::optional<Tensor> results[] = {workspace, g.hidden,   g.w13,    g.w2,
                                           g.weights, g.w13_bias, g.w2_bias};
  for (const auto& result : results) {
    if (!result) continue;
    a.check_no_overlap(*result);
    require_no_overlap(*result, gradient, preactivation);
    for (const auto* other = results; other != &result; ++other)
      require_no_overlap(*result, *other);
  }

  a.check_layout();
  for (const Tensor* tensor : {&gradient, &preactivation, &workspace}) require_contiguous(*tensor);
  for (const auto* result : {&g.hidden, &g.weights, &g.w13_bias, &g.w2_bias})
    require_contiguous(*result, 1);
  p.preactivation = preactivation.data, p.workspace = workspace.data;
  return {p,
          gradient.data,
          Array(g.hidden),
          Array(g.weights),
          Array(g.w13_bias),
          Array(g.w2_bias),
          weight_gradient(g.w13),
          weight_gradient(g.w2)};
}

}  // namespace gmg
