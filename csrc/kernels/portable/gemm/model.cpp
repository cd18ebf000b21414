// What the portable GEMM can run, and in what time.

#include "kernels/gemm_model.h"

namespace gmg {
namespace {

bool can_run(const GemmProblem& p) {
  const bool gathers_rows = p.split != Split::kK && size_of(p.dtype) == 2 &&
                            !p.epilogue.permutes_out && !p.dependency.counters &&
                            p.epilogue.low_rank.rank == 0;
  if (p.w.appends() || p.has_runs()) return false;
  if (p.fused && !(gathers_rows && suits_fusion(p))) return false;
  if (!p.dequantizes()) return true;
  const Operand& w = p.w;
  if (!w.k_major) return false;
  if (w.spec.has_wide_scales() && p.dtype == DType::kFloat16 && !p.fused) return false;
  // Scale bytes are copied in words, and block scales once for each eight rows.
  const bool scales_suit = w.spec.group_k() > 0
                               ? reinterpret_cast<uintptr_t>(w.scale) % 4 == 0
                               : !w.scale || w.scale_rows == w.rows || w.scale_rows % 8 == 0;
  return scales_suit && p.x.has_aligned_lines() && w.has_aligned_lines() && w.row_bytes() % 16 == 0;
}

}  // namespace

GemmEstimate estimate_portable(const GemmKernel& kernel, const GemmProblem& p, const GpuSpec& gpu) {
  if (!can_run(p)) return {};
  GemmSchedule s{
      .tokens = kernel.tokens, .cluster = 1, .n_blocks = ceil_div(p.n, kernel.weight_rows)};
  s.clusters = std::min<int64_t>(gpu.sms, p.max_row_tiles(s.tokens) * s.n_blocks);
  // mma.sync has about half of wgmma's rate, and multiplies FP8 as FP16.
  return timed(kernel, p, GroupLoad(p), s, gpu, [&](double width, double stages) {
    return 2000 + stages * kernel.weight_rows / 8. / size_of(p.dtype) *
                      std::max<double>(width, kernel.step);
  });
}

}  // namespace gmg
