// What each instance of Hopper's GEMM can run, with which schedule, and at what cost.

#include <numeric>

#include "kernels/sm90/gemm/model_traffic.h"

namespace gmg {
namespace {

bool has_aligned_result(const GemmProblem& p) {
  const int64_t stride = size_of(p.out.dtype) * p.out_row_stride;
  return p.out_n_stride == 1 && (reinterpret_cast<uintptr_t>(p.out.data) | stride) % 16 == 0;
}

bool stores_boxes(const GemmProblem& p) {
  return size_of(p.out.dtype) == 2 && has_aligned_result(p) && !p.epilogue.accumulates;
}

bool can_run(const GemmKernel& kernel, const GemmProblem& p) {
  if (kernel.fuses() != p.fused || (p.dependency.counters && !kernel.serves_dependency))
    return false;
  if ((kernel.producer == Producer::kRuns) != p.has_runs() ||
      (kernel.producer == Producer::kTransposed) != (p.dequantizes() && !p.w.k_major))
    return false;
  if (p.has_runs()) return true;
  if (p.fused) {
    if (p.out.dtype == DType::kFloat32) return false;
    if (kernel.producer == Producer::kTransposed) return suits_fusion(p);
    if (kernel.consumers == Consumers::kQuartered && p.epilogue.low_rank.rank > 0) return false;
    // FP8 sums move to FP32 after 128 values, which must have one float scale.
    if (size_of(p.dtype) == 1 && p.w.spec.has_float_scales() && p.w.scale_groups.log_values < 7)
      return false;
    return (kernel.producer == Producer::kGatherK) == (p.split == Split::kK) &&
           suits_fusion(p, p.w.spec.bits > 4 || kernel.takes_odd_rows) &&
           p.w.in_pairs().has_aligned_lines() &&  // TMA loads at least the even rows
           (p.w.spec.group_k() == 0 ||
            p.w.scale_groups.span(kernel.stage_k) <= kernel.scale_pitch) &&
           (!kernel.needs_aligned_scales || p.w.has_aligned_scales());
  }
  if (kernel.promotes != p.promotes || (p.w.appends() && kernel.producer != Producer::kTma))
    return false;
  if (kernel.consumers == Consumers::kUnswapped &&
      (!p.x.scale || p.x.scale_row_stride > UINT32_MAX / 4 || !stores_boxes(p) ||
       p.epilogue.bias.data || p.w.row_scale))
    return false;
  if (kernel.producer == Producer::kElements) return true;
  return p.x.suits_tma() &&
         (kernel.producer == Producer::kTma ? p.w.suits_tma()
                                            : p.w.has_aligned_lines() && p.w.row_bytes() % 16 == 0);
}

int cluster_group_for(const GemmProblem& p, const GemmSchedule& s, int step) {
  if (p.split != Split::kRows || p.groups < 2 || !p.x.k_major || s.clusters == 0) return 0;
  const int size = std::gcd(s.clusters, s.n_blocks);
  const int64_t stages = int64_t{p.k} * size_of(p.dtype) / kGemmStageK;
  // Taking tiles in turn lets clusters drift apart, the more so the coarser the widths. That costs
  // most where k is long, since L2 then loses what they share. With few rows, widths do not set
  // the time.
  const bool coarse = step >= 64;
  const bool gains = p.likely_rows() / p.groups >= (coarse ? 256 : 640) &&
                     stages >= (coarse ? 16 : 40) &&
                     int64_t{p.likely_rows()} / s.tokens * s.n_blocks >= 3 * s.clusters;
  // The scheduler must assign a round in the time of a tile.
  return gains && s.clusters / size <= std::min<int64_t>(kMaxClusterGroups, 2 * stages) ? size : 0;
}

// Whether two blocks gain by sharing their loads of x, although they must then move in step.
bool shares_x(const GemmKernel& kernel, const GemmProblem& p, const GroupLoad& load, int n_tiles) {
  if (kernel.producer == Producer::kElements || p.dependency.counters ||
      (p.max_group_rows > 0 && load.likely_max_rows <= 32))
    return false;
  const bool grouped = load.ragged && kernel.producer == Producer::kTma;
  // Short tiles gain only in a very wide result, or in very long groups.
  if (p.split == Split::kRows && int64_t{p.k} * size_of(p.dtype) <= 2048 && n_tiles <= 32 &&
      !(grouped && load.rows >= 1000))
    return false;
  // Measured: groups of a few tiles each way lose up to a third. Most of their loads go to memory,
  // and both blocks then wait for the slower.
  if (grouped && n_tiles > 2 && load.rows > 160 && load.rows * p.n <= 700'000) return false;
  // With an odd number of tiles one block idles now and then, which shows where reading w binds.
  return n_tiles % 2 == 0 || (n_tiles > 8 && load.rows >= 64);
}

// The tile's tokens and the cluster. Narrow tiles leave room for more stages.
GemmSchedule tiling_of(const GemmKernel& kernel, const GemmProblem& p, const GroupLoad& load) {
  const int n_tiles = ceil_div(p.n, kernel.weight_rows);
  int64_t tokens;
  bool pairs;
  if (kernel.producer == Producer::kGatherK) {
    tokens = round_up(p.rows, 64);
    pairs = p.w.gather ? n_tiles % 2 == 0 || n_tiles > 8 : p.rows > kernel.tokens;
  } else if (kernel.gathers_rows()) {
    const int wanted = kernel.has_long_lines() ? 2 * load.rows : load.likely_max_rows * 5 / 4;
    // Routing may be skewed, and a group that is cut up reads its weights again for each tile.
    tokens = round_up(std::max(wanted, p.max_group_rows), kernel.step);
    // Two blocks that share the weights move in step, so their tiles are cut more coarsely.
    pairs = !p.dequantizes() && p.dependency.awaited_tiles == 0 && load.rows >= kernel.tokens &&
            p.capacity == 0;
  } else {
    // Where x's rows are contiguous, boxes are 64 of them wide and start up to seven early.
    tokens = p.x.k_major ? round_up(std::min(p.rows, std::max({2 * load.likely_max_rows, 64,
                                                               std::min(p.max_group_rows, 128)})),
                                    kernel.step)
                         : round_up(2 * int64_t{load.likely_max_rows} + 7, 64);
    pairs = tokens > 64 && shares_x(kernel, p, load, n_tiles);
  }
  const bool shares_w = p.fused && !p.w.gather;
  return {.tokens = int(std::min<int64_t>(kernel.tokens, tokens)),
          .cluster = 1 + pairs,
          .shares_w = shares_w,
          .n_blocks = shares_w ? n_tiles : ceil_div(n_tiles, 1 + pairs)};
}

// How many tiles there are likely to be, with `n_tiles` along n and up to `tokens` rows each.
double likely_tiles(const GemmProblem& p, const GroupLoad& load, int n_tiles, int tokens) {
  return std::max<double>(load.groups, p.likely_rows() / tokens) * n_tiles;
}

// An atomic counter evens out the SMs only if each draws several tiles. A cluster cannot share a
// draw, so weights with many rows and a long k gain more from clusters that share loads.
bool gains_by_overlap(const GemmProblem& p, const GroupLoad& load, int n_tiles, int tokens,
                      int sms) {
  const int bytes = size_of(p.dtype);
  return p.groups <= Dependency::kMaxGroups &&
         (p.dequantizes() || p.k * bytes <= 1024 || p.likely_rows() * bytes <= 128 * load.groups) &&
         likely_tiles(p, load, n_tiles, tokens) >= 2 * sms;
}

// The SMs end up to a tile apart, so each should draw a few. A part must be long enough to be worth
// its result. Without dequantising, the last SMs get the others' bandwidth and soon catch up.
int log_k_parts(const GemmProblem& p, const GroupLoad& load, const GemmSchedule& s, int sms) {
  if (!p.dequantizes()) return 0;
  const double tiles = likely_tiles(p, load, s.n_blocks, s.tokens);
  int log = 0;
  while (log < KParts::kMaxLog && tiles * (1 << log) < 3 * sms && p.k >> log >= 2048) ++log;
  return log;
}

}  // namespace

GemmEstimate estimate_sm90(const GemmKernel& kernel, const GemmProblem& p, const GpuSpec& gpu) {
  if (!can_run(kernel, p)) return {};
  const GroupLoad load(p);
  GemmSchedule s = tiling_of(kernel, p, load);
  s.cluster_rows = Divisor(std::max(s.tokens, 1) * (s.shares_w ? s.cluster : 1));
  s.clusters = (gpu.sms - p.spare_sms) / s.cluster;
  if (!p.fused) s.clusters = std::min<int64_t>(s.clusters, p.max_row_tiles(s.tokens) * s.n_blocks);
  s.stage_bytes = kernel.w_bytes + s.tokens * kernel.token_bytes;
  s.stages = std::min((kGemmSharedBytes - kernel.fixed_bytes) / s.stage_bytes, kGemmMaxStages);
  s.stores_boxes = !p.fused && stores_boxes(p), s.copies_odd_rows = !p.w.has_aligned_lines();
  s.stores_fours = !s.stores_boxes && has_aligned_result(p) && p.n % 4 == 0;
  s.loads_scales = p.w.has_aligned_scales() && kernel.scale_pitch % 16 == 0;
  schedule_traffic(kernel, p, gpu, s);
  s.cluster_group = cluster_group_for(p, s, kernel.step);
  if (p.fused) {
    // The narrowest tile that holds an expert's mean rows with a margin, or else the widest. The
    // margins are measured, on uneven and on skewed routing.
    const double margin = kernel.producer == Producer::kTransposed ? 2
                          : kernel.spec.bits == 4                  ? 1
                                                                   : 1.25;
    const double lacking = std::max(margin * (p.likely_rows() / p.groups) - kernel.tokens, 0.);
    return {.cost = lacking + kernel.tokens / 1024.,
            .schedule = s,
            .gains_by_overlap = gains_by_overlap(p, load, s.n_blocks, s.tokens, gpu.sms),
            .striping = striping_of(kernel, p, gpu),
            .log_k_parts = log_k_parts(p, load, s, gpu.sms)};
  }
  GemmEstimate estimate = timed(kernel, p, load, s, gpu, [&](double width, double stages) {
    constexpr double kL2BytesPerClock = 42;  // to one SM
    const bool column_scales = p.x.scale && kernel.consumers != Consumers::kUnswapped;
    const double tensor = kernel.weight_rows / 32. * std::max(width, 64.) *
                          (size_of(p.dtype) == 1 ? 1.07 : 1) *
                          (column_scales     ? 1.4
                           : kernel.promotes ? 1.1
                                             : 1);
    const double from_l2 =
        (kernel.weight_rows + width / s.cluster) * kGemmStageK / kL2BytesPerClock;
    const double converting = kernel.producer == Producer::kElements
                                  ? 30 * (kernel.weight_rows + width)
                              : kernel.producer == Producer::kDequantized ? 700
                                                                          : 0;
    return stages * std::max({tensor + 0.25 * from_l2, from_l2, converting});
  });
  estimate.gains_by_overlap =
      kernel.serves_dependency &&
      gains_by_overlap(p, load, ceil_div(p.n, kernel.weight_rows), s.tokens, gpu.sms);
  return estimate;
}

}  // namespace gmg
