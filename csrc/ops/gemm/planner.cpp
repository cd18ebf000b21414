#include "ops/gemm/planner.h"

#include <cmath>
#include <numeric>

#include "common/registry.h"
#include "ops/gemm/portable.h"
#include "ops/gemm/skinny.h"

namespace gmg {
namespace {

// An H100 under load.
constexpr double kClocksPerMicrosecond = 1700, kMemoryBytesPerMicrosecond = 3.05e6;
constexpr double kL2BytesPerClock = 42;  // to one SM
constexpr double kStartMicroseconds = 5;

bool has_work(const GemmProblem& p) { return p.out_rows() > 0 && p.n > 0; }

// A line of stride 0 must be the only one.
bool suits_tma(const Operand& of, int rows, int k) {
  return of.has_aligned_lines() && (of.line_stride() > 0 || (of.k_major ? rows : k) <= 1);
}

bool stores_boxes(const GemmProblem& p) {
  return size_of(p.out.dtype) == 2 && p.out_n_stride == 1 &&
         (reinterpret_cast<uintptr_t>(p.out.data) | 2 * p.out_row_stride) % 16 == 0;
}

bool is_portable(const GemmKernel& kernel) { return kernel.arch != Arch::kSm90; }

bool can_run(const GemmKernel& kernel, const GemmProblem& p, const GpuSpec& gpu) {
  const Weights& w = p.packed;
  if (kernel.dtype != p.dtype || kernel.format != w.format || !is_candidate(kernel, gpu))
    return false;
  if (is_portable(kernel)) return suits_portable_gemm(p);
  if (kernel.promotes != p.promotes) return false;
  if (kernel.consumers == Consumers::kUnswapped &&
      (!p.x_blocks.data || p.x_blocks.row_stride > UINT32_MAX / 4 || !stores_boxes(p) ||
       p.bias.data || p.w_scale.data))
    return false;
  if (kernel.source == GemmSource::kElements) return true;
  if (!suits_tma(p.x, p.rows, p.k)) return false;
  if (kernel.source == GemmSource::kTma) return suits_tma(p.w, p.n, p.k);
  return (reinterpret_cast<uintptr_t>(w.data) | w.expert_stride | w.line_stride |
          int64_t{w.k} * bits_of(w.format) / 8) %
             16 ==
         0;
}

// What the host can guess of the groups, whose true sizes stay on the device.
struct Load {
  double groups, rows, k;  // those that have work, and the means for one of them
  int likely_max_rows;
  bool ragged;

  explicit Load(const GemmProblem& p)
      : groups(std::max(p.groups, 1)),
        rows(p.rows),
        k(p.split == Split::kK ? p.k / groups : p.k),
        likely_max_rows(p.rows),
        ragged(p.split == Split::kRows && p.groups > 1) {
    if (!ragged) return;
    const RowLoad load{p.rows, p.groups, p.rows};
    groups = load.busy_experts, rows = p.rows / groups, likely_max_rows = load.likely_max;
  }
};

GemmSchedule schedule_of(const GemmKernel& kernel, const GemmProblem& p, const Load& load,
                         const GpuSpec& gpu) {
  if (is_portable(kernel)) return portable_schedule(p, kernel.weight_rows, kernel.tokens, gpu);
  GemmSchedule s{};
  // Narrow tiles leave room for more stages. Where x's rows are contiguous, boxes are 64 of them
  // wide and start up to seven early.
  const int wanted = p.x.k_major ? std::min(p.rows, std::max(2 * load.likely_max_rows, 64))
                                 : 2 * load.likely_max_rows + 7;
  s.tokens =
      std::min<int64_t>(kernel.tokens, round_up(int64_t{wanted}, p.x.k_major ? kernel.step : 64));
  const int n_tiles = ceil_div(p.n, kernel.weight_rows);
  // Two blocks that share x move in step, which costs more than it saves where tiles are short,
  // unless the result is very wide. With an odd number of tiles one idles now and then, which shows
  // where reading w binds.
  const bool short_tiles = p.split == Split::kRows && p.k <= 1024 && n_tiles <= 32;
  const bool pairs_up = n_tiles % 2 == 0 || (n_tiles > 8 && load.rows >= 64);
  s.cluster =
      kernel.source != GemmSource::kElements && s.tokens > 64 && pairs_up && !short_tiles ? 2 : 1;
  s.n_blocks = ceil_div(n_tiles, s.cluster);
  s.clusters = std::min<int64_t>(gpu.sms / s.cluster, p.max_row_tiles(s.tokens) * s.n_blocks);
  s.stage_bytes = (kernel.weight_rows + s.tokens) * kGemmStageK;
  s.stages = std::min((kGemmSharedBytes - kernel.fixed_bytes) / s.stage_bytes, kGemmMaxStages);
  s.stores_boxes = stores_boxes(p);
  s.streams_w = p.pdl && streams_weights(p, s.tokens);
  s.cluster_group = cluster_group_for(p, s, kernel.step);
  return s;
}

struct Estimate {
  double width, waves, multiplying, memory;  // a tile's mean tokens; microseconds

  double microseconds() const {
    return kStartMicroseconds + std::max(multiplying, memory) + 0.1 * std::min(multiplying, memory);
  }
};

Estimate estimate(const GemmKernel& kernel, const GemmProblem& p, const Load& load,
                  const GemmSchedule& s, const GpuSpec& gpu) {
  const int size = size_of(p.dtype);
  const double across =
      load.ragged ? std::max(1., load.rows / s.tokens + 0.5) : std::ceil(load.rows / s.tokens);
  const double width = load.ragged
                           ? std::max<double>(kernel.step, (load.rows + kernel.step / 2) / across)
                           : round_up(int(load.rows), kernel.step) / across;
  const double tiles = load.groups * across * s.n_blocks * s.cluster, waves = tiles / gpu.sms;
  const double stages = p.split == Split::kK ? load.k * size / kGemmStageK + 0.6
                                             : ceil_div(int64_t{p.k} * size, kGemmStageK);

  const bool column_scales = p.x_blocks.data && kernel.consumers != Consumers::kUnswapped;
  const double promoting = column_scales ? 1.4 : kernel.promotes ? 1.1 : 1;
  const double tensor =
      kernel.weight_rows / 32. * std::max(width, 64.) * (size == 1 ? 1.07 : 1) * promoting;
  const double from_l2 = (kernel.weight_rows + width / s.cluster) * kGemmStageK / kL2BytesPerClock;
  const double filling = kernel.source == GemmSource::kElements ? 30 * (kernel.weight_rows + width)
                         : kernel.source == GemmSource::kDequantized ? 700
                                                                     : 0;
  const double storing = 300 + kernel.weight_rows * width / 24;
  // mma.sync has about half the rate, and multiplies FP8 as FP16.
  const double loop =
      is_portable(kernel)
          ? 2000 + stages * kernel.weight_rows / 8. / size * std::max<double>(width, kernel.step)
          : stages * std::max({tensor + 0.25 * from_l2, from_l2, filling});
  const bool stores_meanwhile = kernel.consumers != Consumers::kCooperative;
  const double tile = stores_meanwhile ? std::max(loop + 100, storing) : loop + storing;
  const double rounds = load.ragged && waves > 1 ? waves + 0.5 : std::ceil(waves);

  const double w_bytes =
      load.groups * p.n * load.k *
      (kernel.source == GemmSource::kDequantized ? bits_of(kernel.format) / 8. : size);
  const double bytes = w_bytes + load.groups * load.rows * load.k * size +
                       double(p.out_rows()) * p.n * size_of(p.out.dtype);
  return {width, waves, (rounds * tile + storing) / kClocksPerMicrosecond,
          bytes / kMemoryBytesPerMicrosecond};
}

double microseconds(const GemmKernel& kernel, const GemmProblem& p, const Load& load,
                    const GpuSpec& gpu) {
  return can_run(kernel, p, gpu)
             ? estimate(kernel, p, load, schedule_of(kernel, p, load, gpu), gpu).microseconds()
             : kUnsupported;
}

std::string describe(const GemmProblem& p) {
  const char* const splits[] = {"", ", each padded", " that split the rows", " that split K"};
  return concat(p.rows, " rows by N = ", p.n, " by K = ", p.k, " in ", p.dtype, ", for ", p.groups,
                " groups", splits[static_cast<int>(p.split)]);
}

}  // namespace

bool streams_weights(const GemmProblem& p, int tile_rows) {
  // About what L2 holds of data that all SMs use.
  constexpr int64_t kKeptBytes = 24 << 20;
  // Weights must not leave before all of their readers have come, as they would among many stores.
  // With FP4 that is several stages, whose lines are fetched together.
  return p.split == Split::kRows && p.out_rows() * p.n * size_of(p.out.dtype) < kKeptBytes &&
         bits_of(p.packed.format) > 4 && RowLoad{p.rows, p.groups, p.rows}.likely_max <= tile_rows;
}

int cluster_group_for(const GemmProblem& p, const GemmSchedule& s, int step) {
  if (p.split != Split::kRows || p.groups < 2 || !p.x.k_major || s.clusters == 0) return 0;
  const int cluster_group = std::gcd(s.clusters, s.n_blocks);
  const int64_t stages = int64_t{p.k} * size_of(p.dtype) / kGemmStageK;
  // Taking tiles in turn lets clusters drift apart, the more so the coarser the widths. That costs
  // most where k is long, since L2 then loses what they share. With few rows, widths do not set
  // the time.
  const bool coarse = step >= 64;
  const bool gains = p.rows / p.groups >= (coarse ? 256 : 640) && stages >= (coarse ? 16 : 40) &&
                     int64_t{p.rows} / s.tokens * s.n_blocks >= 3 * s.clusters;
  // The scheduler must deal a round in the time of a tile.
  return gains && s.clusters / cluster_group <= std::min<int64_t>(kMaxClusterGroups, 2 * stages)
             ? cluster_group
             : 0;
}

void set_weights(GemmProblem& p, const Weights& w) {
  const bool transposed = w.format == WeightFormat::kTransposed, fp8 = p.dtype == DType::kE4M3;
  const int64_t size = size_of(p.dtype);
  p.n = w.n, p.k = w.k;
  p.w = {w.data, w.expert_stride, transposed ? size : w.line_stride,
         transposed ? w.line_stride : size, !transposed};
  if (bits_of(w.format) < 8 * size) p.packed = w;
  p.promotes = w.format == WeightFormat::kFp8 && (w.scale || fp8);
  p.w_scale = {w.row_scale, w.row_scales, 1, 0};
  if (w.row_scale && w.n > 0) p.rows_per_scale = Divisor(w.n / w.row_scales);
  if (fp8 && w.scale) {
    const int across = ceil_div(w.k, kFp8Block);
    p.w_blocks = {reinterpret_cast<const float*>(w.scale),
                  int64_t{ceil_div(w.n, kFp8Block)} * across, across, 1};
  }
}

double estimated_microseconds(const GemmProblem& p, const GpuSpec& gpu) {
  const Load load(p);
  double least = kUnsupported;
  for (const GemmKernel& kernel : kernels<GemmKernel>())
    least = std::min(least, microseconds(kernel, p, load, gpu));
  return least;
}

void run_grouped_gemm(const GemmProblem& p, const Stream& stream) {
  if (!has_work(p)) return;
  const Load load(p);
  const GemmKernel& kernel = cheapest<GemmKernel>(
      [&](const GemmKernel& k) { return microseconds(k, p, load, stream.gpu); });
  kernel.launch(p, schedule_of(kernel, p, load, stream.gpu), stream);
}

Plan explain_grouped_gemm(const GemmProblem& p, const GpuSpec& gpu) {
  Plan plan{describe(p), gpu.name, {}};
  if (!has_work(p)) return plan;
  const Load load(p);
  for (const GemmKernel& kernel : kernels<GemmKernel>()) {
    if (!can_run(kernel, p, gpu)) continue;
    const GemmSchedule s = schedule_of(kernel, p, load, gpu);
    const Estimate e = estimate(kernel, p, load, s, gpu);
    const char* bound = e.memory > e.multiplying ? "memory"
                        : kernel.source == GemmSource::kElements && !is_portable(kernel)
                            ? "unaligned loads"
                            : "the SMs";
    plan.candidates.push_back(
        {kernel.name, e.microseconds(),
         concat("tiles of ", kernel.weight_rows, " columns by about ", std::lround(e.width),
                " rows, ", is_portable(kernel) ? "on mma.sync, " : concat(s.stages, " stages, "),
                std::round(10 * e.waves) / 10, " waves; bound by ", bound)});
  }
  std::ranges::stable_sort(plan.candidates, {}, &Candidate::microseconds);
  return plan;
}

}  // namespace gmg
