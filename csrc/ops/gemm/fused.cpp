#include "ops/gemm/fused.h"

#include "common/registry.h"
#include "ops/gemm/planner.h"
#include "ops/gemm/portable.h"
#include "ops/gemm/skinny.h"

namespace gmg {
namespace {

bool has_aligned_lines(const Operand& of) {
  return of.has_aligned_lines() && of.line_stride() > 0 && of.line_stride() <= UINT32_MAX;
}

bool can_run(const FusedKernel& kernel, const GemmProblem& p) {
  const bool dequantizes = p.packed.format != WeightFormat::kDense;
  const int k_unit = kernel.splits_k ? 1 : dequantizes ? 32 : 16 / size_of(p.dtype);
  return kernel.dtype == p.dtype && kernel.format == p.packed.format &&
         kernel.splits_k == (p.split == Split::kK) && p.groups > 0 && p.rows > 0 && p.n > 0 &&
         p.k > 0 && p.n % 8 == 0 && p.k % k_unit == 0 && has_aligned_lines(p.x) &&
         has_aligned_lines(p.w) && (!kernel.splits_k || p.rows % 8 == 0) &&
         (!kernel.needs_aligned_scales || has_aligned_scales(p.packed)) &&
         (kernel.arch == Arch::kSm90 || suits_portable_gemm(p));
}

GemmSchedule schedule_of(const FusedKernel& kernel, const GemmProblem& p, const Fusion& fusion,
                         const GpuSpec& gpu) {
  if (!gpu.hopper) return portable_schedule(p, kernel.weight_rows, kernel.tokens, gpu);
  GemmSchedule s{};
  const int n_tiles = ceil_div(p.n, kernel.weight_rows);
  s.shares_w = !fusion.gathers_w;
  if (kernel.splits_k) {
    s.tokens = std::min(kernel.tokens, round_up(p.rows, 64));
    s.cluster = (s.shares_w ? p.rows > s.tokens : n_tiles % 2 == 0 || n_tiles > 8) ? 2 : 1;
  } else {
    const RowLoad load{p.rows, p.groups, p.rows};
    const double mean_rows = p.rows / load.busy_experts;
    // Narrow tiles leave room for more stages.
    s.tokens = std::min(
        kernel.tokens,
        round_up(kernel.needs_aligned_scales ? int(2 * mean_rows) : load.likely_max * 5 / 4,
                 kernel.step));
    // Two blocks that share the weights move in step, so their tiles are cut more coarsely.
    const bool dequantizes = p.packed.format != WeightFormat::kDense;
    s.cluster =
        !dequantizes && fusion.dependency.awaited_tiles == 0 && mean_rows >= kernel.tokens ? 2 : 1;
    s.loads_scales = has_aligned_scales(p.packed);
  }
  s.streams_w = streams_weights(p, s.tokens);
  s.n_blocks = s.shares_w ? n_tiles : ceil_div(n_tiles, s.cluster);
  s.clusters = gpu.sms / s.cluster;
  s.stage_bytes = kernel.stage_bytes + s.tokens * kernel.token_bytes;
  s.stages = std::min((kGemmSharedBytes - kernel.fixed_bytes) / s.stage_bytes, kGemmMaxStages);
  s.cluster_group = cluster_group_for(p, s, kernel.step);
  return s;
}

}  // namespace

bool has_aligned_scales(const Weights& w) {
  const int values = values_per_scale(w.format);
  return values > 0 && (reinterpret_cast<uintptr_t>(w.scale) | w.k / values) % 16 == 0;
}

GemmProblem gemm_over(const SortedRows& sorted, int rows, const Weights& w, DType dtype) {
  const int64_t size = size_of(dtype);
  GemmProblem p{};
  p.groups = w.experts, p.rows = rows, p.dtype = dtype;
  p.split = Split::kRows, p.sizes = {sorted.ends, DType::kInt32}, p.cumulative = true;
  p.leaves_rest = p.pdl = true;
  set_weights(p, w);
  p.x = {nullptr, 0, w.k * size, size, true};
  p.out_n_stride = 1;
  return p;
}

const FusedKernel* find_fused_kernel(const GemmProblem& p, const GpuSpec& gpu) {
  // The narrowest tile that holds twice the mean of an expert's rows, or else the widest.
  const int64_t wanted = 2 * int64_t{p.rows} / std::max(p.groups, 1);
  const auto cost = [&](const FusedKernel& k) {
    return std::pair{std::max<int64_t>(wanted - k.tokens, 0), k.tokens};
  };
  const FusedKernel* best = nullptr;
  for (const FusedKernel& kernel : kernels<FusedKernel>()) {
    if (is_for(kernel.arch, gpu) && can_run(kernel, p) && (!best || cost(kernel) < cost(*best)))
      best = &kernel;
  }
  return best;
}

bool gains_by_overlap(const GemmProblem& second, const GpuSpec& gpu) {
  const FusedKernel* kernel = find_fused_kernel(second, gpu);
  if (!gpu.hopper || !kernel) return false;
  // Tickets even out the SMs only if each takes several. A cluster cannot share one, so 16-bit
  // weights with many rows and a long k gain more from clusters that share their loads.
  const GemmSchedule s = schedule_of(*kernel, second, {.dtype = second.dtype}, gpu);
  const double busy = RowLoad{second.rows, second.groups, second.rows}.busy_experts;
  const bool dense = second.packed.format == WeightFormat::kDense;
  return (!dense || second.k <= 512 || second.rows <= 64 * busy) &&
         std::max<double>(busy, second.rows / s.tokens) * s.n_blocks >= 2 * gpu.sms;
}

void run_overlapped(const GemmProblem& first, Fusion fusion, const GemmProblem& second,
                    int* counters, const Stream& stream) {
  const int tiles = ceil_div(first.n, find_fused_kernel(first, stream.gpu)->weight_rows);
  fusion.dependency = {counters}, fusion.next = {};
  run_fused_gemm(first, fusion, stream);
  run_fused_gemm(second, {.dtype = second.dtype, .dependency = {counters, tiles}}, stream);
}

void run_fused_gemm(const GemmProblem& p, const Fusion& fusion, const Stream& stream) {
  const FusedKernel* kernel = find_fused_kernel(p, stream.gpu);
  if (!kernel) throw std::logic_error("this build has no kernel for the problem");
  kernel->launch(p, fusion, schedule_of(*kernel, p, fusion, stream.gpu), stream);
}

}  // namespace gmg
