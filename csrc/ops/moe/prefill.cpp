// The layer's path for many rows an expert: the router, selection, a stable sort of the slots, gate
// and up with the activation, down, and the sum of each token's slots.

#include "kernels/quantize.h"
#include "kernels/single_kernel.h"
#include "ops/moe/moe.h"

namespace gmg {
namespace {

// With fewer rows an expert, reading the weights sets the pace, whatever the tensor cores multiply.
constexpr int kRowsForFp8 = 64;

// A fused GEMM of `rows` packed rows of type `operand`, less the addresses of x and the result.
GemmProblem fused_gemm(const SkinnyGemm& gemm, const SortedRows& sorted, int rows, DType operand) {
  const Operand& w = gemm.weights;
  GemmProblem p = gemm_over(sorted, Operand::matrix(nullptr, operand, rows, w.k, w.k), w, operand,
                            {nullptr, gemm.dtype}, w.rows >> gemm.activation.gated());
  p.fused = true,
  p.epilogue = {.bias = gemm.bias, .activation = gemm.activation, .dtype = gemm.dtype};
  return p;
}

bool has_kernel(const SkinnyGemm& gemm, DType operand, Plan& plan) {
  return select_gemm_kernel(fused_gemm(gemm, {}, 1, operand), plan);
}

// Each 128 weight rows of a tile must lie in one block of scales.
bool takes_quantized_x(const SkinnyGemm& gemm, Plan& plan) {
  const Operand& w = gemm.weights;
  const int part = w.rows >> gemm.activation.halves();
  const bool whole_blocks = w.scale_rows == part || (part | w.scale_rows) % kFp8Block == 0;
  return w.spec.takes_quantized_x() && !gemm.activation.interleaved && (!w.scale || whole_blocks) &&
         has_kernel(gemm, w.spec.element, plan);
}

// The start of the weights, where reading them binds.
Prefetch start_of(const Operand& w, const LayerProblem& p) {
  constexpr int64_t kBytes = 8 << 20;
  const int64_t expert = w.rows * w.row_bytes();
  if (p.rows_of_expert() > kRowsForFp8 || w.group_stride != expert) return {};
  return {w.data, uint32_t(std::min(kBytes, w.groups * expert) / Prefetch::kChunkBytes)};
}

struct Scratch {
  float *logits, *weights;
  int* ids;
  SortedRows rows;
  uint8_t *x, *h_fp8;  // x is quantised, or K-permuted
  float *x_scales, *h_scales;
  uint8_t *h, *y;
  int64_t bytes;

  Scratch(const LayerProblem& p, int64_t tokens) {
    const bool fp8 = p.quantizes_x;
    const Operand &first = p.up.weights, &second = p.down.weights;
    const int64_t slots = tokens * p.up.slots.rule.top_k, routed = p.router.experts > 0;
    Arena arena(p.workspace);
    logits = arena.take<float>(tokens * p.router.experts);
    weights = arena.take<float>(routed * slots), ids = arena.take<int>(routed * slots);
    rows = arena.sorted_rows(slots, first.groups);
    rows.zeros = arena.take<int>(1 + first.groups);
    x = arena.take<uint8_t>(tokens * first.k * (fp8 ? 1 : 2 * first.spec.is_quantized()));
    x_scales = arena.take<float>(fp8 * tokens * ceil_div(first.k, kFp8Block));
    h_fp8 = arena.take<uint8_t>(fp8 * slots * second.k);
    h_scales = arena.take<float>(fp8 * slots * ceil_div(second.k, kFp8Block));
    h = arena.take<uint8_t>(fp8 && second.scale ? 0 : 2 * slots * second.k);
    y = arena.take<uint8_t>(2 * slots * second.rows);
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
    add_select({slots.rule, router.out, slots.tokens, scratch.weights, scratch.ids,
                start_of(p.up.weights, p)},
               true, plan);
    slots.ids = {scratch.ids, DType::kInt32}, slots.weights = {scratch.weights, DType::kFloat32};
  }
  add_sort(slots, scratch.rows, routes, plan);
  return slots;
}

void multiply_quantized(const LayerProblem& p, const Scratch& scratch, GemmProblem up,
                        GemmProblem down, Plan& plan) {
  const Fp8QuantizeProblem x{.x = p.up.x,
                             .dtype = p.up.dtype,
                             .out = scratch.x,
                             .scales = scratch.x_scales,
                             .rows = p.up.slots.tokens,
                             .k = up.k,
                             .block = up.w.activation_block(),
                             .beside = true};
  add_quantize_fp8(x, plan);
  up.x.data = scratch.x, up.x.set_block_scales(x.scales, 0, x.blocks, up.w.scale != nullptr);
  down.x.data = scratch.h_fp8, down.fused = false;
  if (down.w.scale) {
    up.out = {scratch.h_fp8, down.dtype}, up.epilogue.out_scales = scratch.h_scales;
    down.x.set_block_scales(scratch.h_scales, 0, ceil_div(down.k, kFp8Block), 1);
  }
  plan_gemm(up, plan);
  if (!down.w.scale) {
    add_quantize_fp8(
        {scratch.h, p.up.dtype, scratch.h_fp8, scratch.h_scales, up.rows, down.k, down.k}, plan);
    down.x.row_scale = scratch.h_scales;
  }
  plan_gemm(down, plan);
}

void multiply_in_16_bits(const LayerProblem& p, const Scratch& scratch, GemmProblem up,
                         GemmProblem down, Plan& plan) {
  const int tokens = p.up.slots.tokens;
  up.x.data = p.up.x, down.x.data = scratch.h;
  const GemmKernel& second = found(select_gemm_kernel(down, plan));
  const bool overlaps =
      !p.rounds(down.w) && second.estimate(second, down, plan.gpu).gains_by_overlap;
  up.epilogue.permutes_out = second.needs_permuted_x();
  if (overlaps) up.dependency = {scratch.rows.zeros}, up.next = {};
  const GemmKernel& first = found(select_gemm_kernel(up, plan));
  if (first.needs_permuted_x()) {
    add_k_permute(p.up.x, scratch.x, int64_t{tokens} * up.k / 32, plan);
    up.x.data = scratch.x;
  }
  if (p.rounds(up.w)) {
    add_quantize_fp8(
        {up.x.data, up.dtype, scratch.x, nullptr, tokens, up.k, up.w.activation_block()}, plan);
    up.x.data = scratch.x;
  }
  plan_gemm(up, plan);
  if (p.rounds(down.w))
    add_quantize_fp8(
        {scratch.h, up.dtype, scratch.h, nullptr, up.rows, down.k, down.w.activation_block()},
        plan);
  if (overlaps) down.dependency = {scratch.rows.zeros, ceil_div(up.n, first.weight_rows)};
  // With a short k the stores set the pace, and the fused kernel's are the faster.
  down.fused = overlaps || down.dequantizes() || (down.k <= 512 && p.rows_of_expert() >= 160);
  plan_gemm(down, plan);
}

}  // namespace

GemmProblem gemm_over(const SortedRows& sorted, const Operand& x, const Operand& w, DType dtype,
                      Array out, int64_t out_stride) {
  GemmProblem p = gemm_of(x, w, dtype, out, out_stride);
  p.split = Split::kRows, p.sizes = {sorted.ends, DType::kInt32};
  p.cumulative = p.leaves_rest = p.pdl = true;
  return p;
}

void choose_path(LayerProblem& p, Plan& plan) {
  const bool forces_decode =
      plan.forces(kDecode) || is_forced<SkinnyKernel>(plan) || is_forced<SingleKernel>(plan);
  const bool wanted =
      plan.forces(kPrefill) || is_forced<GemmKernel>(plan) || outgrows_skinny_gemms(p, plan.gpu);
  if (wanted && !forces_decode && p.down.weights.k % 8 == 0) {
    p.quantizes_x = p.quantizes.value_or(p.rows_of_expert() >= kRowsForFp8) &&
                    takes_quantized_x(p.up, plan) && takes_quantized_x(p.down, plan);
    p.prefill = p.quantizes_x ||
                (has_kernel(p.up, p.up.dtype, plan) && has_kernel(p.down, p.up.dtype, plan));
  }
  plan.note(kPrefill, p.prefill), plan.note(kDecode, !p.prefill);
}

int64_t prefill_bytes(const LayerProblem& p, int tokens) { return Scratch(p, tokens).bytes; }

SlotSource plan_prefill(const LayerProblem& p, Plan& plan) {
  const Scratch scratch(p, p.up.slots.tokens);
  const SlotSource slots = sort_slots(p, scratch, plan);
  const DType operand = p.quantizes_x ? p.up.weights.spec.element : p.up.dtype;
  const bool on_input = p.up.weight_on_input;
  GemmProblem up = fused_gemm(p.up, scratch.rows, p.slots(), operand),
              down = fused_gemm(p.down, scratch.rows, p.slots(), operand);
  up.x.gather = scratch.rows.token, up.out.data = scratch.h, down.out.data = scratch.y;
  up.epilogue.row_weight = on_input ? scratch.rows.weight : nullptr;
  up.epilogue.preactivation = p.preactivation, up.next = start_of(down.w, p);
  (p.quantizes_x ? multiply_quantized : multiply_in_16_bits)(p, scratch, up, down, plan);
  add_combine({scratch.y, down.n, scratch.rows.row, on_input ? nullptr : scratch.rows.weight,
               slots.tokens, slots.rule.top_k, down.n, p.out},
              plan);
  return slots;
}

}  // namespace gmg
