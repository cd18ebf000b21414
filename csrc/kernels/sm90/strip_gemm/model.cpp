// What the strip GEMM can run, and where it beats the gathering GEMM.

#include "kernels/gemm_model.h"

namespace gmg {
namespace {

constexpr int kMaxRows = 65535;  // what a grid's second dimension holds

bool can_run(const GemmKernel& kernel, const GemmProblem& p) {
  const Operand& w = p.w;
  const int columns = p.n >> p.epilogue.activation.gated();
  return p.fused && p.split == Split::kRows && p.capacity == 0 && !p.first_row &&
         !p.dependency.counters && p.rows <= kMaxRows && suits_fusion(p) && w.k_major &&
         p.epilogue.low_rank.rank == 0 && p.n % kernel.weight_rows == 0 &&
         (!p.epilogue.permutes_out || columns % 32 == 0);
}

}  // namespace

GemmEstimate estimate_strips(const GemmKernel& kernel, const GemmProblem& p, const GpuSpec& gpu) {
  // The gathering kernels' costs lie between these.
  constexpr double kFirstChoice = 0, kLastChoice = 1e12;
  if (!can_run(kernel, p)) return {};
  const GroupLoad load(p);
  GemmSchedule s{
      .tokens = std::min(kernel.tokens, p.max_group_rows > 0 ? p.max_group_rows : p.rows),
      .n_blocks = p.n / kernel.weight_rows};
  s.stage_bytes = round_up(kernel.w_bytes + s.tokens * kernel.token_bytes, 128);
  s.stages = std::min<int64_t>(kGemmMaxStages, ceil_div(p.w.row_bytes(), kGemmStageK));
  const double waves = load.groups * ceil_div(p.n, 256) / gpu.sms;
  const bool gains = p.batch_invariant && load.rows <= 2 && waves < 2.5;
  return {gains ? kFirstChoice : kLastChoice, s};
}

}  // namespace gmg
