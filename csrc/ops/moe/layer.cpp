// The layer's plan: a path, and that path's launches for each chunk of the batch.

#include "kernels/overflow.h"
#include "ops/moe/moe.h"

namespace gmg {
namespace {

// Cuts the batch evenly into chunks that the workspace holds, and returns their bytes. A masked
// layout is one chunk.
int64_t cut_into_chunks(LayerProblem& p) {
  constexpr int kMinChunk = 256;
  for (int most = p.masked || (p.prefill && p.preactivation) ? p.batch
                  : p.prefill                                ? kPrefillChunk
                                                             : kDecodeChunk;
       ; most /= 2) {
    // Multiples of eight tokens keep each chunk's rows as aligned as the first's.
    p.chunk = p.batch <= most
                  ? p.batch
                  : round_up(ceil_div(int64_t{p.batch}, ceil_div(int64_t{p.batch}, most)), 8);
    const int64_t bytes = p.prefill ? prefill_bytes(p, p.chunk) : decode_bytes(p, p.chunk);
    if (p.workspace_bytes < 0 || p.workspace_bytes >= bytes) return bytes;
    require(most > kMinChunk && !p.masked, "workspace", "must hold at least ", bytes,
            " bytes, which ops.", p.masked ? "masked" : "moe", "_workspace_bytes covers; got ",
            p.workspace_bytes);
  }
}

Array offset(const Array& array, int64_t elements) {
  return {array.data ? static_cast<char*>(array.data) + elements * size_of(array.dtype) : nullptr,
          array.dtype};
}

void repair_overflow(const LayerProblem& p, Plan& plan) {
  ResultRepair repair{.up = p.up,
                      .down = p.down,
                      .up_adapter = p.up_adapter,
                      .down_adapter = p.down_adapter,
                      .x = p.x,
                      .counts = p.live.counts,
                      .out = p.out};
  if (p.shared) {
    const LayerProblem alone = shared_expert_alone(p);
    repair.shared_up = alone.up, repair.shared_down = alone.down;
    repair.shared = true, repair.gate = p.shared->gate;
  }
  add_overflow_repair(repair, plan);
}

void plan_chunk(LayerProblem p, int64_t first, Plan& plan) {
  SlotSource& slots = p.up.slots;
  const int64_t places = first * slots.rule.top_k;
  slots.tokens = std::min<int64_t>(p.chunk, p.batch - first);
  slots.ids = offset(slots.ids, places), slots.weights = offset(slots.weights, places);
  if (!p.masked) p.x.rows = slots.tokens;
  p.x.data += first * p.x.row_stride, p.x.scale += sizeof(float) * first * p.x.scale_row_stride;
  p.up.x = p.x.data, p.out = offset(p.out, first * p.x.k);
  p.router.x = p.up.x, p.router.tokens = slots.tokens, p.router.batch = p.batch;
  slots = p.prefill ? plan_prefill(p, plan) : plan_decode(p, plan);
  // The routed experts come last, and their repair covers the shared one.
  if (p.up.dtype == DType::kFloat16 && slots.rule.top_k > 0) repair_overflow(p, plan);
}

// Decode has no sorted rows, so a GEMM of its own works out the preactivation again.
void plan_preactivation(const LayerProblem& p, Plan& plan) {
  const Operand& w = p.up.weights;
  if (!p.preactivation || w.groups == 0) return;
  const int slots = p.slots();
  Arena arena(p.workspace);
  const SortedRows rows = arena.sorted_rows(slots, w.groups);
  uint8_t* x = arena.take<uint8_t>(int64_t{slots} * w.k * 2);
  add_sort(p.up.slots, rows, false, plan);
  add_gather({p.up.x, x, rows.token, rows.ends + w.groups - 1, slots, w.k, w.k}, plan);
  if (p.rounds(w)) add_quantize_fp8(quantizing(p, w, x, x, nullptr, slots, w.k), plan);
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

std::string describe(const LayerProblem& layer, const std::vector<LayerProblem>& passes) {
  const LayerProblem& p = passes.back();
  const Operand& w = layer.up.weights;
  const std::string rows =
      p.masked ? concat("Up to ", p.x.rows, " rows in ", p.up.dtype, " for each of ")
               : concat(p.batch, " tokens in ", p.up.dtype, ", each for ", p.up.slots.rule.top_k,
                        " of ");
  return concat(rows, w.groups, " ", w.spec.name, " experts with H = ", w.k,
                " and I = ", p.down.weights.k, ", by the ", p.prefill ? kPrefill : kDecode, " path",
                p.quantizes_h   ? " with FP8 activations"
                : p.quantizes_x ? " with FP8 activations for gate and up"
                                : "",
                p.rank() > 0 ? concat(", with adapters of rank ", p.rank()) : "",
                !p.shared            ? ""
                : passes.size() == 1 ? "; the shared expert joins them"
                                     : "; the shared expert runs before them");
}

}  // namespace

Fp8QuantizeProblem quantizing(const LayerProblem& p, const Operand& w, const void* from, void* to,
                              float* scales, int rows, int k) {
  return {.x = from,
          .dtype = p.up.dtype,
          .out = to,
          .scales = scales,
          .rows = p.masked ? p.x.rows : rows,
          .k = k,
          .block = w.has_block_scales() ? w.spec.block_k : k,
          .live = p.live,
          .permutes = w.spec.converts_to_fp8()};
}

void plan_layer(LayerProblem layer, Plan& plan) {
  std::vector<LayerProblem> passes = passes_of(layer, plan);
  int64_t bytes = 0;
  for (LayerProblem& p : passes) bytes = std::max(bytes, cut_into_chunks(p));
  if (layer.workspace_bytes < 0) layer.workspace = plan.workspace(bytes);
  if (plan.policy.explains) plan.problem = describe(layer, passes);
  for (LayerProblem& p : passes) {
    const Operand& w = p.up.weights;
    p.workspace = layer.workspace;
    for (int64_t first = 0; first < p.batch && w.k > 0; first += p.chunk)
      plan_chunk(p, first, plan);
    if (p.prefill) continue;
    plan_preactivation(w.appends() ? layer : p, plan);
    if (w.appends()) plan_preactivation(shared_expert_alone(layer), plan);
  }
}

int64_t saving_workspace_bytes(int64_t tokens, int64_t top_k, int64_t hidden, int64_t intermediate,
                               int experts) {
  // No layer takes more than one that quantises its activations for weights without block scales,
  // or one that permutes them.
  LayerProblem p{};
  p.quantizes = true, p.up.slots.rule.top_k = top_k;
  Operand &first = p.up.weights, &second = p.down.weights;
  first.spec = second.spec = spec_of(DType::kE4M3), first.groups = experts;
  p.x = Operand::matrix(nullptr, DType::kBFloat16, tokens, hidden, hidden);
  first.k = second.rows = hidden, second.k = intermediate;
  int64_t bytes = decode_bytes(p, std::min<int64_t>(tokens, kDecodeChunk));
  for (const bool quantizes_x : {false, true}) {
    p.quantizes_x = p.quantizes_h = quantizes_x;
    bytes = std::max(bytes, prefill_bytes(p, tokens));
  }
  return bytes + round_up(sizeof(float) * tokens, 128);  // a shared expert's gates
}

}  // namespace gmg
