#include "plan/expert_gemm.h"

#include <cmath>

#include "core/check.h"
#include "core/registry.h"

namespace gmg {
namespace {

int lab(const char* name, const ExpertGemm& gemm, int otherwise) {
  const char* v =
      getenv(concat(name, gemm.activation.kind == Activation::Kind::kNone ? "2" : "1").c_str());
  return v && atoi(v) >= 0 ? atoi(v) : otherwise;
}

double row_bytes(const Weights& w) { return w.k * (bits_of(w.format) / 8.); }

// In units of the time that the weights alone would take to read. It does not ask which axis of
// 16-bit weights is contiguous, so that both orders get the same tiles and give the same bits.
double estimated_cost(const ExpertKernel& kernel, const ExpertGemm& gemm, const RowLoad& load,
                      const Gpu& gpu) {
  const Weights& w = gemm.weights;
  if (kernel.format != w.format || kernel.dtype != gemm.dtype) return kUnsupported;
  if (int r = lab("ROWS", gemm, 0))
    return std::abs(kernel.weight_rows - r) * 100 +
           std::abs(kernel.tokens - lab("TOK", gemm, load.most_rows <= 8 ? 8 : 32));
  const int stage_k =
      expert_stage::slices_across(kernel.weight_rows) * expert_stage::slice_k(w.format);
  const double stages = ceil_div(std::max(w.k, 1), stage_k),
               tiles = ceil_div(std::max(w.n, 1), kernel.weight_rows);
  const double padding =
      stages * stage_k * tiles * kernel.weight_rows / (std::max(w.k, 1) * double(std::max(w.n, 1)));
  const double busy = std::max(load.busy_experts(), 1.), mean_rows = load.rows / busy;
  const double likely_most = std::min<double>(load.most_rows, 2 * mean_rows + 4);
  const double passes = std::max(1., 0.5 + 0.5 * likely_most / kernel.tokens);
  const double x_traffic =
      std::min<double>(mean_rows, kernel.tokens) * 16 / (kernel.weight_rows * bits_of(w.format));
  const double blocks = busy * std::ceil(mean_rows / kernel.tokens) * tiles;
  const double idle_sms = std::max(1., 1.8 * gpu.sms / blocks);
  const double short_lines = kernel.weight_rows / 256. * 0.08, epilogue = 0.08 / stages;
  return (0.5 + 0.5 * padding) * passes * idle_sms *
         (1 + 0.1 * x_traffic + short_lines + epilogue + 0.01 * (kernel.tokens > 8));
}

}  // namespace

double RowLoad::busy_experts() const {
  if (experts == 0) return 0;
  return std::max(experts * -std::expm1(-double(rows) / experts),
                  std::min<double>(experts, double(rows) / std::max(most_rows, 1)));
}

int64_t RowLoad::most_groups(int group_rows) const {
  const int64_t busy = std::min<int64_t>(experts, rows);
  return busy + (rows - busy) / group_rows;
}

const ExpertKernel& select_expert_kernel(const ExpertGemm& gemm, const RowLoad& load,
                                         const Gpu& gpu) {
  return cheapest<ExpertKernel>(
      [&](const ExpertKernel& kernel) { return estimated_cost(kernel, gemm, load, gpu); });
}

void launch_expert_gemm(const ExpertKernel& kernel, const ExpertGemm& gemm, const RowLoad& load,
                        int group_rows, int groups, const Stream& stream) {
  using namespace expert_stage;
  const Weights& w = gemm.weights;
  ExpertSchedule s = tile_geometry(gemm, kernel.weight_rows);
  s.group_rows = group_rows, s.groups = groups;

  int blocks_per_sm = lab("BPS", gemm, kernel.blocks_per_sm);
  if (!fits(w.format, kernel.weight_rows, group_rows, blocks_per_sm)) blocks_per_sm = 2;
  s.shared_bytes =
      std::max(budget(blocks_per_sm), round_up(gemm.slots.rule.selection_bytes(), 128));
  s.first_wave = lab("EARLY", gemm, blocks_per_sm) * stream.gpu.sms;

  // A block should be long enough to be worth starting, and short enough to even out the SMs'
  // loads.
  const int tiles = ceil_div(s.tile.part_rows, s.tile.span);
  const double tile_bytes = std::max(kernel.weight_rows * row_bytes(w), 1.);
  const double all_bytes =
      std::max(load.busy_experts(), double(load.rows) / group_rows) * tiles * tile_bytes;
  const double block_bytes =
      std::min(all_bytes / (2 * stream.gpu.sms), 1024. * lab("KB", gemm, 128));
  s.tiles_per_block = std::clamp(static_cast<int>(block_bytes / tile_bytes + 0.5), 1, tiles);
  s.row_blocks = Divisor(ceil_div(tiles, s.tiles_per_block));
  s.tiles_per_block = ceil_div(tiles, s.row_blocks.value);
  s.lab = lab("LAB", gemm, 0);
  kernel.launch(gemm, s, stream);
}

ExpertGemm validate_group_gemm(const Tensor& input, const WeightArguments& weight,
                               const std::optional<Tensor>& counts, const Tensor& out) {
  require_dtype(input, {DType::kBFloat16, DType::kFloat16});
  require(input.dim() == 2 || input.dim() == 3, input.name,
          "shape must be [M, K] or [E, rows, K]; got ", input.sizes);
  require_rows(input, "[..., K]");
  const Weights w = weight.check(input.dtype);
  require(w.experts <= kMostExperts, weight.data.name, "at most ", kMostExperts,
          " experts are supported; got ", w.experts);
  require(input.size(-1) == w.k, input.name, "K must equal the weight's K = ", w.k, "; got ",
          input.size(-1));
  const bool padded = input.dim() == 3;
  require(!padded || input.size(0) == w.experts, input.name,
          "must have the weight's E = ", w.experts, " experts; got shape ", input.sizes);
  require(padded || counts, "expert_counts", "must be a tensor for input [M, K]; got None");
  if (counts) {
    require_dtype(*counts, {DType::kInt32, DType::kInt64, DType::kInt16, DType::kInt8,
                            DType::kUInt8, DType::kUInt16, DType::kUInt32, DType::kUInt64});
    require_shape(*counts, {w.experts}, "[E]");
  }
  require_dtype(out, {input.dtype});
  require_shape_like(out, input, w.n, "[..., N]");
  require_no_overlap(out, input, counts);
  weight.check_no_overlap(out);

  require_contiguous(input);
  weight.check_layout();
  require_contiguous(counts, 1);
  require_contiguous(out, 1);

  ExpertGemm gemm{};
  gemm.weights = w;
  gemm.dtype = input.dtype, gemm.x = input.as<uint8_t>();
  gemm.out = Array(out), gemm.out_stride = w.n;
  gemm.source = padded ? RowSource::kPaddedCounts : RowSource::kCounts;
  gemm.rows = input.size(-2), gemm.counts = Array(counts);
  return gemm;
}

void run_group_gemm(const ExpertGemm& gemm, const Stream& stream) {
  const int experts = gemm.weights.experts;
  const bool padded = gemm.source == RowSource::kPaddedCounts;
  const RowLoad load{padded ? int64_t{experts} * gemm.rows : gemm.rows, experts, gemm.rows};
  if (load.rows == 0 || gemm.weights.n == 0) return;
  const ExpertKernel& kernel = select_expert_kernel(gemm, load, stream.gpu);
  const int group_rows = std::min(kernel.tokens, gemm.rows);
  // The rows past the last expert's count as one more expert's.
  const int groups = padded ? experts * ceil_div(gemm.rows, group_rows)
                            : RowLoad{load.rows, experts + 1, gemm.rows}.most_groups(group_rows);
  launch_expert_gemm(kernel, gemm, load, group_rows, groups, stream);
}

}  // namespace gmg
