#include "ops/moe/prefill.h"

#include "common/registry.h"
#include "kernels/quantize.h"
#include "kernels/single_kernel.h"
#include "ops/gemm/fused.h"
#include "ops/gemm/planner.h"
#include "ops/gemm/skinny.h"
#include "ops/moe/validate.h"
#include "ops/routing/validate.h"

namespace gmg {
namespace {

// With fewer rows an expert, reading the weights sets the pace, whatever the tensor cores multiply.
constexpr int kRowsForFp8 = 64;

bool has_kernel(const SkinnyGemm& gemm, DType dtype, const GpuSpec& gpu) {
  return find_fused_kernel(gemm_over({}, 1, gemm.weights, dtype), gpu);
}

// Each 128 weight rows of a tile must lie in one block of scales.
bool suits_fp8(const SkinnyGemm& gemm, const GpuSpec& gpu) {
  const Weights& w = gemm.weights;
  const int part = w.n >> gemm.activation.halves();
  const bool whole_blocks = w.scale_rows == part || (part | w.scale_rows) % kFp8Block == 0;
  return w.format == WeightFormat::kFp8 && !gemm.activation.interleaved &&
         (!w.scale || whole_blocks) && has_kernel(gemm, DType::kE4M3, gpu);
}

// The start of the weights, where reading them binds.
Prefetch start_of(const Weights& w, const LayerProblem& p) {
  constexpr int64_t kBytes = 8 << 20;
  const int64_t expert = int64_t{w.n} * w.k * bits_of(w.format) / 8;
  if (rows_of_expert(p) > kRowsForFp8 || w.expert_stride != expert) return {};
  return {w.data, uint32_t(std::min(kBytes, w.experts * expert) / Prefetch::kChunkBytes)};
}

struct Scratch {
  float *logits, *weights;
  int* ids;
  SortedRows rows;
  uint8_t *x, *h_fp8;  // x is quantised, or K-permuted for weights that are dequantised
  float *x_scales, *h_scales;
  uint8_t *h, *y;
  int64_t bytes;

  // `ops.moe_workspace_bytes` bounds what this takes.
  Scratch(const LayerProblem& p, int64_t tokens) {
    const bool fp8 = p.in_fp8;
    const Weights &first = p.up.weights, &second = p.down.weights;
    const int64_t slots = tokens * p.up.slots.rule.top_k, routed = p.router.experts > 0;
    Arena arena(p.workspace);
    logits = arena.take<float>(tokens * p.router.experts);
    weights = arena.take<float>(routed * slots), ids = arena.take<int>(routed * slots);
    rows = take_sorted_rows(arena, slots, first.experts);
    rows.zeros = arena.take<int>(1 + first.experts);
    x = arena.take<uint8_t>(tokens * first.k * (fp8 ? 1 : 2 * first.is_quantized()));
    x_scales = arena.take<float>(fp8 * tokens * ceil_div(first.k, kFp8Block));
    h_fp8 = arena.take<uint8_t>(fp8 * slots * second.k);
    h_scales = arena.take<float>(fp8 * slots * ceil_div(second.k, kFp8Block));
    h = arena.take<uint8_t>(fp8 && second.scale ? 0 : 2 * slots * second.k);
    y = arena.take<uint8_t>(2 * slots * second.n);
    bytes = arena.used();
  }
};

SlotSource sort_slots(const LayerProblem& p, const Scratch& scratch, const Stream& stream) {
  SlotSource slots = p.up.slots;
  const bool routes = p.router.experts > 0;
  if (routes) {
    RouterProblem router = p.router;
    router.out = {scratch.logits, DType::kFloat32};
    run_router(router, stream);
    launch_select({slots.rule, router.out, slots.tokens, scratch.weights, scratch.ids,
                   start_of(p.up.weights, p)},
                  true, stream);
    slots.ids = {scratch.ids, DType::kInt32}, slots.weights = {scratch.weights, DType::kFloat32};
  }
  launch_sort(slots, scratch.rows, routes, stream);
  return slots;
}

void multiply_in_fp8(const LayerProblem& p, const Scratch& scratch, GemmProblem up, Fusion fusion,
                     GemmProblem down, const Stream& stream) {
  const Weights &first = p.up.weights, &second = p.down.weights;
  const int x_blocks = ceil_div(first.k, first.activation_block()),
            h_blocks = ceil_div(second.k, second.activation_block());
  quantize_fp8({p.up.x, p.up.dtype, scratch.x, scratch.x_scales, p.up.slots.tokens, first.k,
                first.activation_block(), x_blocks, false, true},
               stream);
  up.x.data = scratch.x, up.x_blocks = {scratch.x_scales, 0, x_blocks, first.scale != nullptr};
  fusion.weights = first;
  down.x.data = scratch.h_fp8;
  if (second.scale) {
    up.out = {scratch.h_fp8, DType::kE4M3}, fusion.out_scales = scratch.h_scales;
    down.x_blocks = {scratch.h_scales, 0, h_blocks, 1};
  } else {
    down.x_scale.data = scratch.h_scales;
  }
  run_fused_gemm(up, fusion, stream);
  if (!second.scale) {
    quantize_fp8(
        {scratch.h, p.up.dtype, scratch.h_fp8, scratch.h_scales, up.rows, second.k, second.k, 1},
        stream);
  }
  run_grouped_gemm(down, stream);
}

void multiply_in_16_bits(const LayerProblem& p, const Scratch& scratch, GemmProblem up,
                         Fusion fusion, GemmProblem down, const Stream& stream) {
  const Weights &first = p.up.weights, &second = p.down.weights;
  const int tokens = p.up.slots.tokens;
  up.x.data = p.up.x, down.x.data = scratch.h;
  const bool pairs = stream.gpu.hopper;  // the portable kernel takes x as it is
  if (first.is_quantized() && pairs) {
    launch_k_permute(p.up.x, scratch.x, int64_t{tokens} * first.k / 32, stream);
    up.x.data = scratch.x;
  }
  if (p.rounds(first)) {
    round_through_fp8({up.x.data, scratch.x, up.dtype, tokens, first.k, first.activation_block()},
                      stream);
    up.x.data = scratch.x;
  }
  fusion.permutes_out = second.is_quantized() && pairs;
  if (!p.rounds(second) && gains_by_overlap(down, stream.gpu))
    return run_overlapped(up, fusion, down, scratch.rows.zeros, stream);
  run_fused_gemm(up, fusion, stream);
  if (p.rounds(second)) {
    round_through_fp8(
        {scratch.h, scratch.h, up.dtype, up.rows, second.k, second.activation_block()}, stream);
  }
  // With a short k the stores set the pace, and the gathering kernel's are the faster.
  const bool short_k = second.k <= 512 && rows_of_expert(p) >= 160;
  second.is_quantized() || short_k ? run_fused_gemm(down, {.dtype = down.dtype}, stream)
                                   : run_grouped_gemm(down, stream);
}

}  // namespace

int64_t rows_of_expert(const LayerProblem& p) {
  const SlotSource& slots = p.up.slots;
  return int64_t{p.batch} * slots.rule.top_k / std::max({slots.map_size, slots.local_experts, 1});
}

SortedRows take_sorted_rows(Arena& arena, int64_t slots, int experts) {
  return {arena.take<int>(experts), arena.take<int>(experts),
          arena.take<int>(slots),   arena.take<float>(slots),
          arena.take<int>(slots),   arena.take<int>(ceil_div(slots, kSortSection) * experts)};
}

bool multiplies_in_fp8(const LayerProblem& p, const GpuSpec& gpu) {
  return p.quantizes.value_or(rows_of_expert(p) >= kRowsForFp8) && suits_fp8(p.up, gpu) &&
         suits_fp8(p.down, gpu);
}

bool prefers_prefill(const LayerProblem& p, const GpuSpec& gpu) {
  if (forced_kernel == "few_tokens" || is_forced<SkinnyKernel>() || is_forced<SingleKernel>())
    return false;
  // Measured: the other path's GEMMs are bound by mma.sync from about this many rows, and its sort
  // and its sums in FP32 grow dear with the slots. FP4 gains sooner where TMA can load its scales.
  const Weights& w = p.up.weights;
  const bool fp4 = bits_of(w.format) == 4, boxes = has_aligned_scales(w);
  const bool faster = gpu.hopper
                          ? rows_of_expert(p) >= (boxes ? 12 : 17) ||
                                int64_t{p.batch} * p.up.slots.rule.top_k >= (boxes ? 2048 : 2560)
                          : rows_of_expert(p) >= (fp4 ? 24 : 16) || p.batch > kDecodeChunk;
  if (!faster && forced_kernel != "many_tokens") return false;
  return p.down.weights.k % 8 == 0 &&
         (multiplies_in_fp8(p, gpu) ||
          (has_kernel(p.up, p.up.dtype, gpu) && has_kernel(p.down, p.up.dtype, gpu)));
}

int64_t prefill_bytes(const LayerProblem& p, int tokens) { return Scratch(p, tokens).bytes; }

SlotSource run_prefill(const LayerProblem& p, const Stream& stream) {
  const int tokens = p.up.slots.tokens, top_k = p.up.slots.rule.top_k, hidden = p.down.weights.n;
  const bool fp8 = p.in_fp8, on_input = p.up.weight_on_input;
  const Scratch scratch(p, tokens);
  const SlotSource slots = sort_slots(p, scratch, stream);

  const DType dtype = p.up.dtype, operands = fp8 ? DType::kE4M3 : dtype;
  GemmProblem up = gemm_over(scratch.rows, tokens * top_k, p.up.weights, operands),
              down = gemm_over(scratch.rows, tokens * top_k, p.down.weights, operands);
  up.bias = p.up.bias, up.out = {scratch.h, dtype}, up.out_row_stride = down.k;
  down.bias = p.down.bias, down.out = {scratch.y, dtype}, down.out_row_stride = hidden;
  const Fusion fusion{.token = scratch.rows.token,
                      .weight = on_input ? scratch.rows.weight : nullptr,
                      .activation = p.up.activation,
                      .preactivation = p.preactivation,
                      .dtype = dtype,
                      .next = start_of(p.down.weights, p)};
  (fp8 ? multiply_in_fp8 : multiply_in_16_bits)(p, scratch, up, fusion, down, stream);
  launch_combine({scratch.y, hidden, scratch.rows.row, on_input ? nullptr : scratch.rows.weight,
                  tokens, top_k, hidden, p.out},
                 stream);
  return slots;
}

}  // namespace gmg
