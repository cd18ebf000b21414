// The layer's path for many rows an expert: the router, selection, a stable sort of the slots, gate
// and up with the activation, down, and the sum of each token's slots. A masked layout is sorted
// already, and takes the two GEMMs alone.

#include "ops/moe/moe.h"

namespace gmg {
namespace {

// One of the layer's two.
GemmProblem gemm_for(const LayerProblem& layer, const SkinnyGemm& gemm, const SortedRows& sorted) {
  const bool first = &gemm == &layer.up, fp8 = first ? layer.quantizes_x : layer.quantizes_h;
  GemmProblem p = fused_gemm(gemm, sorted, layer.slots(), fp8 ? DType::kE4M3 : gemm.dtype);
  p.expected_rows = layer.expected_rows(), p.max_group_rows = layer.x.rows;
  p.batch_invariant = layer.batch_invariant;
  // Kernels are chosen by the rank, before the term has its addresses.
  p.epilogue.low_rank.rank = (first ? layer.up_adapter : layer.down_adapter).rank();
  if (layer.masked) p.sizes = layer.live.counts, p.cumulative = false, p.capacity = layer.x.rows;
  return p;
}

// The width of K-permuted rows.
int padded(int k) { return round_up(k, 32); }
void pad(Operand& x) { x.k = padded(x.k), x.row_stride = x.row_bytes(); }

// The start of the weights, where most experts are busy and reading them binds. With 4 bits,
// the routing's kernels lose more behind these loads than the GEMM gains.
Prefetch start_of(const Operand& w, const LayerProblem& p, int64_t bytes) {
  const int64_t expert = w.rows * w.row_bytes(), rows = p.rows_of_expert();
  if (rows < 4 || rows > 64 || w.spec.bits == 4 || w.group_stride != expert ||
      !w.has_aligned_lines())
    return {};
  return {w.data, uint32_t(std::min(bytes, w.stack().groups * expert) / Prefetch::kChunkBytes)};
}

// For the results of all of KParts but the first. They may weigh as much as the GEMM's input, and
// must stay in L2. Only a GEMM that dequantises gains by them. A bias would come with each, and a
// shared expert must give the same bits whether it joins the others or not.
int64_t bytes_for_parts(const LayerProblem& p, int64_t slots) {
  const Operand& w = p.down.weights;
  const int64_t row = round_up(int64_t{w.rows}, 8), most = ((1 << KParts::kMaxLog) - 1) * row;
  if (!w.spec.is_quantized() || w.k < row || p.quantizes_h || p.batch_invariant || p.masked ||
      p.shared || p.down.bias.data)
    return 0;
  return std::min(2 * slots * std::min<int64_t>(most, w.k), int64_t{24} << 20);
}

struct Scratch {
  float *logits, *weights, *gates;
  int* ids;
  SortedRows rows{};
  uint8_t *x, *h_fp8;  // x is quantised, dequantised or K-permuted
  float *x_scales, *h_scales;
  uint8_t *h, *y;
  RowView z;  // where it is unfused
  void* projections;
  int64_t bytes;

  Scratch(const LayerProblem& p, int64_t tokens) {
    const bool fp8 = p.quantizes_x, fp8_input = p.x.spec.is_quantized();
    const Operand &first = p.up.weights, &second = p.down.weights;
    const int64_t slots = tokens * p.up.slots.places(), routed = p.router.experts > 0;
    Arena arena(p.workspace);
    logits = arena.take<float>(tokens * p.router.experts);
    weights = arena.take<float>(routed * slots), ids = arena.take<int>(routed * slots);
    gates = p.gate().data ? arena.take<float>(tokens) : nullptr;
    if (!p.masked) rows = arena.sorted_rows(slots, first.groups);
    rows.counter_count = Dependency::kGroups + first.groups;
    rows.counters = arena.take<int>(rows.counter_count);
    x = arena.take<uint8_t>(tokens *
                            (fp8 ? !fp8_input * first.k
                                 : 2 * (fp8_input || first.spec.is_quantized()) * padded(first.k)));
    x_scales = arena.take<float>((fp8 && !fp8_input) * tokens * ceil_div(first.k, kFp8Block));
    h_fp8 = arena.take<uint8_t>(p.quantizes_h * slots * second.k);
    h_scales = arena.take<float>(p.quantizes_h * slots * ceil_div(second.k, kFp8Block));
    h = arena.take<uint8_t>(
        p.quantizes_h && second.has_block_scales() ? 0 : 2 * slots * padded(second.k));
    y = p.masked
            ? static_cast<uint8_t*>(p.out.data)
            : arena.take<uint8_t>(2 * slots * round_up(second.rows, 8) + bytes_for_parts(p, slots));
    z = {p.preactivation ? p.preactivation : arena.take<uint16_t>(p.unfused * slots * first.rows),
         first.rows};
    projections = p.projections ? p.projections : arena.take<uint16_t>(slots * p.ranks());
    bytes = arena.used();
  }
};

SlotSource sort_slots(const LayerProblem& p, const Scratch& scratch, Plan& plan) {
  SlotSource slots = p.up.slots;
  const bool routes = p.router.experts > 0;
  if (routes) {
    RouterProblem router = p.router;
    router.out = {scratch.logits, DType::kFloat32};
    plan_router(router, plan);
  }
  if (routes && are_few(slots) && !p.unfused) {
    slots.logits = scratch.logits;
  } else if (routes) {
    add_select({slots.rule,
                {scratch.logits, DType::kFloat32},
                slots.tokens,
                scratch.weights,
                scratch.ids,
                start_of(p.up.weights, p, 24 << 20)},
               true, plan);
    slots.ids = {scratch.ids, DType::kInt32}, slots.weights = {scratch.weights, DType::kFloat32};
  }
  add_sort(slots, scratch.rows, routes, plan);
  return slots;
}

// If it `overlaps`, `down` starts on each expert as soon as `up` has stored its activations. The
// sort clears the counters, where there is one.
void plan_up(const LayerProblem& p, const Scratch& scratch, GemmProblem& up, GemmProblem& down,
             bool overlaps, Plan& plan) {
  if (overlaps) {
    up.dependency = {scratch.rows.counters}, up.next = {};
    down.dependency = {scratch.rows.counters,
                       ceil_div(up.n, found(select_gemm_kernel(up, plan)).weight_rows)};
    if (p.masked) add_zeros(scratch.rows.counters, scratch.rows.counter_count, plan);
  }
  plan_gemm(up, plan);
}

// Returns how the combine follows it.
Stripes plan_down(const Scratch& scratch, GemmProblem& down, Plan& plan) {
  const GemmKernel& kernel = found(select_gemm_kernel(down, plan));
  const auto [tiles, spare_sms, gains] = kernel.estimate(kernel, down, plan.gpu).striping;
  const bool striped = down.dependency.counters && down.k_parts.log == 0 && tiles > 0 &&
                       (gains || plan.forces(kStriped));
  if (plan.note(kStriped, striped))
    down.dependency.stripe_tiles = tiles, down.spare_sms = spare_sms;
  plan_gemm(down, plan);
  if (!striped) return {};
  return {scratch.rows.counters + Dependency::kStripes, scratch.rows.ends + down.groups - 1,
          tiles * kernel.weight_rows, kernel.weight_rows};
}

void prepare_fp8_x(const LayerProblem& p, const Scratch& scratch, GemmProblem& up, Plan& plan) {
  if (const Operand& x = p.x; x.spec.is_quantized()) {
    // The kernel numbers the rows of all groups in turn.
    const int64_t rest = p.masked ? x.scale_group_stride - x.rows * x.scale_row_stride : 0;
    up.x.data = x.data, up.x.set_block_scales(x.scale, rest, x.scale_row_stride, x.scale_k_stride);
  } else {
    Fp8QuantizeProblem input =
        quantizing(p, up.w, x.data, scratch.x, scratch.x_scales, x.rows, up.x.k);
    input.beside = !p.masked;
    add_quantize_fp8(input, plan);
    up.x.data = scratch.x;
    if (up.dequantizes())
      up.x.row_scale = input.scales;
    else
      up.x.set_block_scales(input.scales, 0, input.blocks, up.w.scale != nullptr);
  }
}

void prepare_16_bit_x(const LayerProblem& p, const Scratch& scratch, bool permutes, GemmProblem& up,
                      Plan& plan) {
  up.x.data = p.x.data;
  if (permutes || p.x.spec.is_quantized()) {
    add_copy({p.x, p.live, {scratch.x, up.dtype}, permutes, !p.masked}, plan);
    up.x.data = scratch.x;
    if (permutes) pad(up.x);
  }
  if (p.quantizes_input()) {
    add_quantize_fp8(quantizing(p, up.w, up.x.data, scratch.x, nullptr, p.x.rows, up.x.k), plan);
    up.x.data = scratch.x;
  }
}

// They follow from the whole batch, whose bits must not depend on its chunks.
KParts parts_of_k(LayerProblem p, Plan& plan) {
  const Operand& w = p.down.weights;
  const int top_k = p.up.slots.rule.top_k;
  const int64_t slots = int64_t{p.batch} * top_k, y_bytes = 2 * slots * round_up(w.rows, 8),
                room = bytes_for_parts(p, slots);
  if (room == 0 || room < y_bytes || w.groups > Dependency::kMaxGroups || plan.forces(kStriped))
    return {};
  p.up.slots.tokens = p.x.rows = p.batch;
  const GemmProblem whole = gemm_for(p, p.down, {});
  const GemmKernel& kernel = found(select_gemm_kernel(whole, plan));
  if (kernel.producer != Producer::kGather) return {};
  for (int log = plan.forces(kSplitK) ? KParts::kMaxLog
                                      : kernel.estimate(kernel, whole, plan.gpu).log_k_parts;
       log > 0; --log) {
    const int parts = 1 << log, length = round_up(ceil_div(w.k, parts), KParts::kUnit);
    if ((parts - 1) * y_bytes <= room && top_k * parts <= kMaxTopK && (parts - 1) * length < w.k)
      return {log, length};
  }
  return {};
}

// For one scale in each row of h. The quantiser starts on the SMs that `up` leaves first.
void plan_up_and_quantize(const LayerProblem& p, const Scratch& scratch, GemmProblem& up,
                          const GemmProblem& down, Plan& plan) {
  Fp8QuantizeProblem rows =
      quantizing(p, down.w, scratch.h, scratch.h_fp8, scratch.h_scales, up.rows, down.x.k);
  const GemmKernel& first = found(select_gemm_kernel(up, plan));
  rows.beside = !p.masked && first.serves_dependency && up.groups <= Dependency::kMaxGroups;
  if (rows.beside) {
    up.dependency = {scratch.rows.counters};
    rows.awaited = {scratch.rows.counters + Dependency::kGroups, scratch.rows.ends, up.groups,
                    ceil_div(up.n, first.weight_rows)};
  }
  plan_gemm(up, plan), add_quantize_fp8(rows, plan);
}

Stripes multiply_with_fp8_h(const LayerProblem& p, const Scratch& scratch, GemmProblem up,
                            GemmProblem& down, Plan& plan) {
  prepare_fp8_x(p, scratch, up, plan);
  down.x.data = scratch.h_fp8, down.fused = down.dequantizes();
  if (down.w.has_block_scales()) {
    up.out = {scratch.h_fp8, down.dtype}, up.epilogue.out_scales = scratch.h_scales;
    down.x.set_block_scales(scratch.h_scales, 0, ceil_div(down.k, kFp8Block), 1);
    const GemmKernel& second = found(select_gemm_kernel(down, plan));
    plan_up(p, scratch, up, down, second.estimate(second, down, plan.gpu).gains_by_overlap, plan);
  } else {
    plan_up_and_quantize(p, scratch, up, down, plan);
    down.x.row_scale = scratch.h_scales;
  }
  return plan_down(scratch, down, plan);
}

Stripes multiply_with_16_bit_h(const LayerProblem& p, const Scratch& scratch, GemmProblem up,
                               GemmProblem& down, Plan& plan) {
  down.x.data = scratch.h;
  const GemmKernel& second = found(select_gemm_kernel(down, plan));
  up.epilogue.permutes_out = second.needs_permuted_x();
  if (second.needs_permuted_x()) pad(down.x), up.out_row_stride = down.x.k;
  const GemmKernel& first = found(select_gemm_kernel(up, plan));
  const bool adapts_down = p.down_adapter.rank() > 0;
  const GemmEstimate estimate = second.estimate(second, down, plan.gpu);
  const bool can_overlap = !p.rounds(down.w) && !adapts_down && first.serves_dependency;
  if (can_overlap && second.producer == Producer::kGather) down.k_parts = parts_of_k(p, plan);
  plan.note(kSplitK, down.k_parts.log > 0);
  const bool overlaps = can_overlap && (estimate.gains_by_overlap || down.k_parts.log > 0 ||
                                        (plan.forces(kStriped) && estimate.striping.tiles > 0));

  p.quantizes_x ? prepare_fp8_x(p, scratch, up, plan)
                : prepare_16_bit_x(p, scratch, first.needs_permuted_x(), up, plan);
  up.epilogue.low_rank = plan_projection(p.up_adapter, {p.x.data, p.x.k, scratch.rows.token},
                                         p.projection(false), p, scratch.rows, plan);
  plan_up(p, scratch, up, down, overlaps, plan);
  down.epilogue.low_rank =
      plan_projection(p.down_adapter, {scratch.h, down.x.k, nullptr, second.needs_permuted_x()},
                      p.projection(true), p, scratch.rows, plan);
  if (p.rounds(down.w))
    add_quantize_fp8(quantizing(p, down.w, scratch.h, scratch.h, nullptr, up.rows, down.x.k), plan);
  // With a short k the stores set the pace, and the fused kernel's are the faster.
  down.fused = overlaps || adapts_down || down.dequantizes() ||
               second.producer == Producer::kStrips || (down.k <= 512 && p.rows_of_expert() >= 160);
  return plan_down(scratch, down, plan);
}

}  // namespace

GemmProblem gemm_over(const SortedRows& sorted, const Operand& x, const Operand& w, DType dtype,
                      Array out, int64_t out_stride) {
  GemmProblem p = gemm_of(x, w, dtype, out, out_stride);
  p.split = Split::kRows, p.sizes = {sorted.ends, DType::kInt32};
  p.cumulative = p.leaves_rest = p.pdl = true;
  return p;
}

GemmProblem fused_gemm(const SkinnyGemm& gemm, const SortedRows& sorted, int rows, DType operand) {
  const Operand& w = gemm.weights;
  GemmProblem p = gemm_over(sorted, Operand::matrix(nullptr, operand, rows, w.k, w.k), w, operand,
                            {nullptr, gemm.dtype}, w.rows >> gemm.activation.gated());
  p.fused = true,
  p.epilogue = {.bias = gemm.bias, .activation = gemm.activation, .dtype = gemm.dtype};
  return p;
}

int64_t prefill_bytes(const LayerProblem& p, int tokens) { return Scratch(p, tokens).bytes; }

SlotSource plan_prefill(LayerProblem p, Plan& plan) {
  const Scratch scratch(p, p.up.slots.tokens);
  p.projections = scratch.projections;
  const SlotSource slots = p.masked ? p.up.slots : sort_slots(p, scratch, plan);
  if (scratch.gates) add_gates({p.x, p.up.dtype, p.gate(), scratch.gates, true}, plan);
  const bool on_input = p.up.weight_on_input;
  GemmProblem up = gemm_for(p, p.up, scratch.rows), down = gemm_for(p, p.down, scratch.rows);
  up.x.gather = scratch.rows.token, up.out.data = scratch.h, down.out.data = scratch.y;
  up.epilogue.row_weight = on_input ? scratch.rows.weight : nullptr;
  up.epilogue.preactivation = p.preactivation, up.next = start_of(down.w, p, 8 << 20);
  const RowView y{scratch.y, round_up(down.n, 8)};
  Stripes stripes{};
  if (p.unfused) {
    plan_unfused(p, slots, {scratch.rows, scratch.z, {scratch.h, down.k}, y}, plan);
  } else {
    stripes =
        (p.quantizes_h ? multiply_with_fp8_h : multiply_with_16_bit_h)(p, scratch, up, down, plan);
  }
  if (p.masked) return slots;
  add_combine(
      {y.data, y.stride, scratch.rows.row, on_input ? nullptr : scratch.rows.weight, slots.tokens,
       slots.rule.top_k, down.n, p.out, slots.shared, p.down.accumulates, scratch.gates,
       slots.tokens >= 4 * plan.gpu.sms && up.expected_rows <= 2 * slots.tokens, scratch.x, stripes,
       down.k_parts.log, down.rows},
      plan);
  return slots;
}

}  // namespace gmg
