// The layer's plan: a path, and that path's launches for each chunk of the batch.

#include "kernels/overflow.h"
#include "kernels/quantize.h"
#include "ops/moe/moe.h"

namespace gmg {
namespace {

// Cuts the batch evenly into chunks that the workspace holds.
void cut_into_chunks(LayerProblem& p, Plan& plan) {
  constexpr int kMinChunk = 256;
  for (int most = !p.prefill        ? kDecodeChunk
                  : p.preactivation ? p.batch
                                    : kPrefillChunk;
       ; most /= 2) {
    // Multiples of eight tokens keep each chunk's rows as aligned as the first's.
    p.chunk = p.batch <= most
                  ? p.batch
                  : round_up(ceil_div(int64_t{p.batch}, ceil_div(int64_t{p.batch}, most)), 8);
    const int64_t bytes = p.prefill ? prefill_bytes(p, p.chunk) : decode_bytes(p, p.chunk);
    if (p.workspace_bytes < 0) p.workspace = plan.workspace(p.workspace_bytes = bytes);
    if (p.workspace_bytes >= bytes) return;
    require(most > kMinChunk, "workspace", "must hold at least ", bytes,
            " bytes, which ops.moe_workspace_bytes covers; got ", p.workspace_bytes);
  }
}

Array offset(const Array& array, int64_t elements) {
  return {array.data ? static_cast<char*>(array.data) + elements * size_of(array.dtype) : nullptr,
          array.dtype};
}

void plan_chunk(LayerProblem p, int64_t first, Plan& plan) {
  SlotSource& slots = p.up.slots;
  const int64_t values = first * p.up.weights.k, places = first * slots.rule.top_k;
  slots.tokens = std::min<int64_t>(p.chunk, p.batch - first);
  slots.ids = offset(slots.ids, places), slots.weights = offset(slots.weights, places);
  p.up.x += 2 * values, p.out = offset(p.out, values);
  p.router.x = p.up.x, p.router.tokens = slots.tokens, p.router.batch = p.batch;
  slots = p.prefill ? plan_prefill(p, plan) : plan_decode(p, plan);
  if (p.up.dtype == DType::kFloat16) add_overflow_repair(p.up, p.down, p.out, plan);
}

// Decode has no sorted rows, so a GEMM of its own works out the preactivation again.
void plan_preactivation(const LayerProblem& p, Plan& plan) {
  const Operand& w = p.up.weights;
  const int slots = p.slots();
  Arena arena(p.workspace);
  const SortedRows rows = arena.sorted_rows(slots, w.groups);
  uint8_t* x = arena.take<uint8_t>(int64_t{slots} * w.k * 2);
  add_sort(p.up.slots, rows, false, plan);
  add_gather({p.up.x, x, rows.token, rows.ends + w.groups - 1, slots, w.k, w.k}, plan);
  if (p.rounds(w))
    add_quantize_fp8({x, p.up.dtype, x, nullptr, slots, w.k, w.activation_block()}, plan);
  plan_group_gemm({.dtype = p.up.dtype,
                   .x = x,
                   .out = {p.preactivation, p.up.dtype},
                   .out_stride = w.rows,
                   .weights = w,
                   .source = RowSource::kCounts,
                   .rows = slots,
                   .counts = {rows.counts, DType::kInt32}},
                  plan);
}

}  // namespace

void plan_layer(LayerProblem p, Plan& plan) {
  choose_path(p, plan);
  cut_into_chunks(p, plan);
  const Operand& w = p.up.weights;
  if (plan.policy.explains) {
    plan.problem = concat(
        p.batch, " tokens in ", p.up.dtype, ", each for ", p.up.slots.rule.top_k, " of ", w.groups,
        " ", w.spec.name, " experts with H = ", w.k, " and I = ", p.down.weights.k, ", by the ",
        p.prefill ? kPrefill : kDecode, " path", p.quantizes_x ? " with FP8 activations" : "");
  }
  for (int64_t first = 0; first < p.batch && w.k > 0; first += p.chunk) plan_chunk(p, first, plan);
  if (!p.prefill && p.preactivation && w.groups > 0) plan_preactivation(p, plan);
}

int64_t saving_workspace_bytes(int64_t tokens, int64_t top_k, int64_t hidden, int64_t intermediate,
                               int experts) {
  // No layer takes more than one that quantises its activations for weights without block scales.
  LayerProblem p{};
  p.quantizes = true, p.up.slots.rule.top_k = top_k;
  Operand &first = p.up.weights, &second = p.down.weights;
  first.spec = second.spec = spec_of(DType::kE4M3), first.groups = experts;
  first.k = second.rows = hidden, second.k = intermediate;
  int64_t bytes = decode_bytes(p, std::min<int64_t>(tokens, kDecodeChunk));
  for (const bool quantizes_x : {false, true})
    p.quantizes_x = quantizes_x, bytes = std::max(bytes, prefill_bytes(p, tokens));
  return bytes;
}

}  // namespace gmg
