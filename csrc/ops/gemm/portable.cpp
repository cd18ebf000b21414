#include "ops/gemm/portable.h"

#include <algorithm>

namespace gmg {

bool suits_portable_gemm(const GemmProblem& p) {
  const Weights& w = p.packed;
  if (w.format == WeightFormat::kDense) return true;
  // FP4's scales are copied in words, and FP8's once for each eight rows.
  const bool scales_suit = values_per_scale(w.format) > 0
                               ? reinterpret_cast<uintptr_t>(w.scale) % 4 == 0
                               : !w.scale || w.scale_rows == w.n || w.scale_rows % 8 == 0;
  return scales_suit && p.x.has_aligned_lines() && p.w.has_aligned_lines() &&
         int64_t{w.k} * bits_of(w.format) % 128 == 0;
}

GemmSchedule portable_schedule(const GemmProblem& p, int weight_rows, int tokens,
                               const GpuSpec& gpu) {
  GemmSchedule s{};
  s.tokens = tokens, s.cluster = 1, s.n_blocks = ceil_div(p.n, weight_rows);
  s.clusters = std::min<int64_t>(gpu.sms, p.max_row_tiles(tokens) * s.n_blocks);
  return s;
}

}  // namespace gmg
