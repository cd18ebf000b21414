#include "ops/gemm/skinny.h"

#include <cmath>

#include "common/check.h"
#include "common/registry.h"

namespace gmg {
namespace {

// Wherever the persistent kernel can run, it should.
constexpr double kPortablePenalty = 4;

double row_bytes(const Weights& w) { return w.k * (bits_of(w.format) / 8.); }

// TMA needs aligned rows, and FP8's scales are fetched for 16 rows at a time.
bool suits_persistent(const SkinnyGemm& gemm, const GpuSpec& gpu) {
  const Weights& w = gemm.weights;
  const int part_rows = w.n >> gemm.activation.halves();
  const bool block_scaled = w.format == WeightFormat::kFp8 && w.scale;
  return gpu.hopper && gemm.slots.tokens > 0 && gemm.slots.rule.top_k <= gpu.sms && w.experts > 0 &&
         w.n > 0 && w.k > 0 && w.k % 8 == 0 &&
         (reinterpret_cast<uintptr_t>(w.data) | w.expert_stride | w.line_stride) % 16 == 0 &&
         w.line_stride >= row_bytes(w) && (w.expert_stride > 0 || w.experts == 1) &&
         (!block_scaled || (part_rows | w.scale_rows) % 16 == 0);
}

// Fitted to an H100, in units of the time that the weights alone would take to read. For a layer
// both kernels rank their tiles alike, so that 16-bit weights in either order get the same tile and
// give the same bits.
double estimated_cost(const SkinnyKernel& kernel, const SkinnyGemm& gemm, const RowLoad& load,
                      const GpuSpec& gpu) {
  const Weights& w = gemm.weights;
  if (kernel.format != w.format || kernel.dtype != gemm.dtype) return kUnsupported;
  if (kernel.persistent() && !suits_persistent(gemm, gpu)) return kUnsupported;
  const bool in_layer = gemm.slots.tokens > 0;
  const int rows = kernel.weight_rows, k = std::max(w.k, 1), n = std::max(w.n, 1);
  const int stage_k = skinny_stage::warps_across(rows) * skinny_stage::warp_tile_k(w.format);
  const double stages = ceil_div(k, stage_k), tiles = ceil_div(n, rows);
  const double padding = 0.5 + 0.5 * (stages * stage_k / k) * (tiles * rows / n);

  // An expert with more rows than a group holds is dequantised more than once.
  const double passes = std::max(1., 0.5 + 0.5 * load.likely_max / kernel.tokens);
  const double mean_rows = load.rows / load.busy_experts;
  const double waves = load.busy_experts * std::ceil(mean_rows / kernel.tokens) * tiles / gpu.sms;
  // With no dequantising and one tile of tokens, 55% of the SMs can use all of the bandwidth.
  const double enough = !in_layer && bits_of(w.format) == 16 && kernel.tokens == 8 ? 0.55 : 1;
  // With several tokens the last wave is half full on average. The portable FP8 kernels were
  // measured to choose better without that.
  const bool on_average = gemm.slots.tokens > 1 && (kernel.persistent() || bits_of(w.format) != 8);
  const double rounds = on_average ? waves + 0.5 : std::ceil(waves);
  const double idle_sms = waves < 1 ? std::max(1., enough / waves) : 0.5 + 0.5 * rounds / waves;

  const double x_bytes =
      std::min<double>(mean_rows, kernel.tokens) * 16 / (rows * bits_of(w.format));
  // Memory serves short lines less well, which matters less where the portable kernel dequantises
  // FP4.
  const double at_128 = bits_of(w.format) > 4 ? 0.05 : kernel.persistent() ? 0.06 : 0.02;
  const double short_lines = at_128 * (rows / 128.) * (rows / 128.);
  const double epilogue = 0.15 / stages;
  // Only the portable kernels for eight tokens fit three blocks on an SM, which FP4 needs.
  const bool wants_three = in_layer && !kernel.persistent() && bits_of(w.format) == 4;
  const double many_tiles = kernel.tokens <= 8 ? 0 : wants_three ? 0.3 : 0.01;
  const double extras = (in_layer ? 0.1 : 0.6) * x_bytes + short_lines + epilogue + many_tiles;
  return (kernel.persistent() ? 1 : kPortablePenalty) * padding * passes * idle_sms * (1 + extras);
}

}  // namespace

RowLoad::RowLoad(int64_t rows, int experts, int max_rows) : rows(rows), experts(experts) {
  const double at_random = experts * -std::expm1(-double(rows) / std::max(experts, 1));
  const double at_least = std::min<double>(experts, double(rows) / std::max(max_rows, 1));
  busy_experts = std::max({at_random, at_least, 1.});
  likely_max = std::min<double>(max_rows, std::ceil(2 * rows / busy_experts + 3));
}

int64_t RowLoad::max_groups(int group_rows) const {
  const int64_t busy = std::min<int64_t>(experts, rows);
  return busy + (rows - busy) / group_rows;
}

const SkinnyKernel& select_skinny_kernel(const SkinnyGemm& gemm, const RowLoad& load,
                                         const GpuSpec& gpu) {
  return cheapest<SkinnyKernel>(
      [&](const SkinnyKernel& kernel) { return estimated_cost(kernel, gemm, load, gpu); });
}

SkinnySchedule schedule_skinny_gemm(const SkinnyKernel& kernel, const SkinnyGemm& gemm,
                                    const RowLoad& load, int group_rows, int groups,
                                    const GpuSpec& gpu) {
  SkinnySchedule s = tile_geometry(gemm, kernel, group_rows, gpu);
  s.groups = groups;
  s.first_wave = skinny_stage::blocks_on_sm(gemm.weights.format, kernel.tokens) * gpu.sms;

  // A run of tiles should be long enough to be worth starting, and short enough to even out the
  // SMs. Dequantising FP4 leaves no time to catch up after a start, but with a few tokens the end
  // of the down projection weighs more.
  const int tiles = ceil_div(s.tile.part_rows, s.tile.span);
  const double tile_bytes = std::max(kernel.weight_rows * row_bytes(gemm.weights), 1.);
  const double all_tiles = std::max(load.busy_experts, double(load.rows) / group_rows) * tiles;
  const bool ends_soon =
      gemm.source == RowSource::kRouteToken && gemm.activation.kind == Activation::Kind::kNone;
  const bool short_runs = kernel.persistent() && (bits_of(gemm.weights.format) > 4 || ends_soon);
  const double run_bytes = short_runs ? 64 << 10 : 128 << 10;
  const int min_ranges = (kernel.persistent() ? 3 : gemm.slots.tokens > 1 ? 8 : 2) * gpu.sms;
  int run = static_cast<int>(std::min(all_tiles / min_ranges, run_bytes / tile_bytes) + 0.5);
  // One token's groups are known in number, so each SM can have exactly one run.
  if (kernel.persistent() && gemm.source != RowSource::kTable && gemm.slots.tokens == 1)
    run = ceil_div(tiles, std::max(gpu.sms / groups, 1));
  s.row_blocks = Divisor(ceil_div(tiles, std::clamp(run, 1, tiles)));
  s.tiles_per_block = ceil_div(tiles, s.row_blocks.value);
  return s;
}

RowLoad load_of(const SkinnyGemm& gemm) {
  const int experts = gemm.weights.experts;
  return {gemm.source == RowSource::kPaddedCounts ? int64_t{experts} * gemm.rows : gemm.rows,
          experts, gemm.rows};
}

double few_row_microseconds(const SkinnyKernel& kernel, const SkinnyGemm& gemm,
                            const GpuSpec& gpu) {
  const RowLoad load = load_of(gemm);
  const double bytes = load.busy_experts * gemm.weights.n * row_bytes(gemm.weights);
  const double dequantizing = bits_of(gemm.weights.format) == 4 ? 1.4 : 1;
  return 2 +
         estimated_cost(kernel, gemm, load, gpu) / kPortablePenalty * dequantizing * bytes / 3.1e6;
}

void run_few_rows(const SkinnyGemm& gemm, const Stream& stream) {
  const int experts = gemm.weights.experts;
  const bool padded = gemm.source == RowSource::kPaddedCounts;
  const RowLoad load = load_of(gemm);
  const SkinnyKernel& kernel = select_skinny_kernel(gemm, load, stream.gpu);
  const int group_rows = std::min(kernel.tokens, gemm.rows);
  // The rows past the last expert's count as one more expert's.
  const int groups = padded ? experts * ceil_div(gemm.rows, group_rows)
                            : RowLoad{load.rows, experts + 1, gemm.rows}.max_groups(group_rows);
  kernel.launch(gemm, schedule_skinny_gemm(kernel, gemm, load, group_rows, groups, stream.gpu),
                stream);
}

}  // namespace gmg
