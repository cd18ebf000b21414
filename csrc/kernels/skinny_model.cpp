// Which skinny kernel runs a problem, and how its tiles are shared out.

#include "kernels/skinny_schedule.h"

namespace gmg {
namespace {

// Wherever the persistent kernel can run, it should.
constexpr double kPortablePenalty = 4;

// TMA needs aligned rows or pairs of rows, and FP8's scales are fetched for 16 rows at a time.
bool suits_persistent(const SkinnyGemm& gemm, const GpuSpec& gpu) {
  const Operand& w = gemm.weights;
  const int part_rows = w.rows >> gemm.activation.halves();
  const bool block_scaled = w.has_block_scales();
  const bool in_pairs = part_rows % 2 == 0 && w.in_pairs().has_aligned_lines();
  return !gemm.batch_invariant && gemm.slots.tokens > 0 && gemm.slots.places() <= gpu.sms &&
         w.groups > 0 && w.rows > 0 && w.k > 0 && w.k % 8 == 0 &&
         (w.has_aligned_lines() || (w.spec.bits == 4 && in_pairs)) &&
         (w.spec.bits > 4 || gemm.has_loadable_rows()) && w.row_stride >= w.row_bytes() &&
         (w.group_stride > 0 || w.groups == 1) &&
         (!block_scaled || (part_rows | w.scale_rows) % 16 == 0);
}

// Fitted to an H100, in units of the time that the weights alone would take to read. For a layer
// both kernels rank their tiles alike, so that 16-bit weights in either order get the same tile and
// give the same bits.
double estimated_cost(const SkinnyKernel& kernel, const SkinnyGemm& gemm, const RowLoad& load,
                      const GpuSpec& gpu) {
  const Operand& w = gemm.weights;
  if (kernel.dtype != gemm.dtype || kernel.spec != w.spec || kernel.k_major != w.k_major)
    return kUnsupported;
  if (kernel.persistent() && !suits_persistent(gemm, gpu)) return kUnsupported;
  // The order of the sums depends on the tile's height alone.
  if (gemm.batch_invariant && kernel.weight_rows != 64) return kUnsupported;
  const bool in_layer = gemm.slots.tokens > 0;
  const int rows = kernel.weight_rows, k = std::max(w.k, 1), n = std::max(w.rows, 1);
  const int stage_k = skinny_stage::warps_across(rows) * skinny_stage::warp_tile_k(w.spec.bits);
  const double stages = ceil_div(k, stage_k), tiles = ceil_div(n, rows);
  const double padding = 0.5 + 0.5 * (stages * stage_k / k) * (tiles * rows / n);

  // An expert with more rows than a group holds is dequantised more than once.
  const double passes = std::max(1., 0.5 + 0.5 * load.likely_max / kernel.tokens);
  const double mean_rows = load.rows / load.busy_experts;
  const double waves = load.busy_experts * std::ceil(mean_rows / kernel.tokens) * tiles / gpu.sms;
  // With no dequantising and one tile of tokens, 55% of the SMs can use all of the bandwidth.
  const double enough = !in_layer && w.spec.bits == 16 && kernel.tokens == 8 ? 0.55 : 1;
  // With several tokens the last wave is half full on average. The portable FP8 kernels were
  // measured to choose better without that.
  const bool on_average = gemm.slots.tokens > 1 && (kernel.persistent() || w.spec.bits != 8);
  const double rounds = on_average ? waves + 0.5 : std::ceil(waves);
  const double idle_sms = waves < 1 ? std::max(1., enough / waves) : 0.5 + 0.5 * rounds / waves;

  const double x_bytes = std::min<double>(mean_rows, kernel.tokens) * 16 / (rows * w.spec.bits);
  // Memory serves short lines less well, which matters less where the portable kernel dequantises
  // FP4.
  const double at_128 = w.spec.bits > 4 ? 0.05 : kernel.persistent() ? 0.06 : 0.02;
  const double short_lines = at_128 * (rows / 128.) * (rows / 128.);
  // Several tokens on small 16-bit experts were measured to lose more at each tile's end.
  const double epilogue = (gemm.slots.tokens > 1 && w.spec.bits == 16 ? 0.4 : 0.15) / stages;
  // Only the portable kernels for eight tokens fit three blocks on an SM, which FP4 needs.
  const bool wants_three = in_layer && !kernel.persistent() && w.spec.bits == 4;
  const double many_tiles = kernel.tokens <= 8 ? 0 : wants_three ? 0.3 : 0.01;
  // Faster memory, as on an H200, outruns the many small copies that fill a short tile's stage.
  const bool outruns = gemm.slots.tokens > 1 && w.spec.bits > 4 && gpu.memory_speed > 1;
  const double copies = outruns ? 0.18 * (gpu.memory_speed - 1) * 128 / rows : 0;
  const double extras =
      (in_layer ? 0.1 : 0.6) * x_bytes + short_lines + epilogue + many_tiles + copies;
  return (kernel.persistent() ? 1 : kPortablePenalty) * padding * passes * idle_sms * (1 + extras);
}

}  // namespace

const SkinnyKernel& select_skinny_kernel(const SkinnyGemm& gemm, const RowLoad& load, Plan& plan) {
  return found(cheapest<SkinnyKernel>(plan, [&](const SkinnyKernel& kernel) {
    return estimated_cost(kernel, gemm, load, plan.gpu);
  }));
}

SkinnySchedule schedule_skinny_gemm(const SkinnyKernel& kernel, const SkinnyGemm& gemm,
                                    const RowLoad& load, int group_rows, int groups,
                                    const GpuSpec& gpu) {
  SkinnySchedule s = tile_geometry(gemm, kernel, group_rows, gpu);
  s.groups = groups;
  s.first_wave = skinny_stage::blocks_on_sm(gemm.weights.spec, kernel.tokens) * gpu.sms;

  // A range of tiles should be long enough to be worth starting, and short enough to even out the
  // SMs. Dequantising FP4 leaves no time to catch up after a start, so its ranges are long, and
  // only the down projection's last are cut.
  const int tiles = ceil_div(s.tile.part_rows, s.tile.span);
  const double tile_bytes = std::max<double>(kernel.weight_rows * gemm.weights.row_bytes(), 1);
  const double all_tiles = std::max(load.busy_experts, double(load.rows) / group_rows) * tiles;
  const bool four_bits = gemm.weights.spec.bits == 4, last = gemm.activation.is_none();
  const double range_bytes = !kernel.persistent()                       ? 128 << 10
                             : !four_bits                               ? 64 << 10
                             : last || gemm.source != RowSource::kTable ? 128 << 10
                                                                        : 256 << 10;
  const int min_ranges = (kernel.persistent() ? 3 : gemm.slots.tokens > 1 ? 8 : 2) * gpu.sms;
  int range = static_cast<int>(std::min(all_tiles / min_ranges, range_bytes / tile_bytes) + 0.5);
  // One token's groups are known in number, so each SM can have exactly one run.
  if (kernel.persistent() && gemm.source != RowSource::kTable && gemm.slots.tokens == 1 &&
      load.rows == gemm.slots.places())
    range = ceil_div(tiles, std::max(gpu.sms / groups, 1));
  s.row_blocks = Divisor(ceil_div(tiles, std::clamp(range, 1, tiles)));
  s.tiles_per_block = ceil_div(tiles, s.row_blocks.value);
  s.part_tiles = std::max<int>((64 << 10) / tile_bytes + 0.5, 1);
  if (four_bits && last && gemm.slots.tokens > 1 && s.part_tiles < s.tiles_per_block)
    s.cut_ranges = gpu.sms;
  return s;
}

double skinny_microseconds(const SkinnyKernel& kernel, const SkinnyGemm& gemm, const GpuSpec& gpu) {
  const RowLoad load = gemm.load();
  const double bytes = load.busy_experts * gemm.weights.rows * gemm.weights.row_bytes();
  // Dequantising 4 bits takes longer than an H100's memory does.
  const double pace =
      gemm.weights.spec.bits == 4 ? std::max(1.4, 1 / gpu.memory_speed) : 1 / gpu.memory_speed;
  return 2 + estimated_cost(kernel, gemm, load, gpu) / kPortablePenalty * pace * bytes / 3.1e6;
}

}  // namespace gmg
