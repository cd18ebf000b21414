// What the GEMM that splits k can run, and at what cost on an H100.

#include "kernels/gemm_model.h"
#include "kernels/sm90/split_gemm/split_gemm.h"

namespace gmg {
namespace {

bool can_run(const GemmProblem& p) {
  return p.split == Split::kNone && p.groups == 1 && p.k > 0 && !p.fused && p.out_n_stride == 1 &&
         !p.epilogue.bias.data && !p.epilogue.accumulates && suits_tma(p.x) && suits_tma(p.w);
}

}  // namespace

GemmEstimate estimate_split(const GemmKernel& kernel, const GemmProblem& p, const GpuSpec& gpu) {
  constexpr double kBytesPerMicrosecond = 3.1e6, kSmBytesPerMicrosecond = 7e4;
  const int side = kernel.tokens, width = std::min(side, p.rows);
  const int64_t tiles = int64_t{ceil_div(p.rows, side)} * ceil_div(p.n, side);
  // Its blocks are not persistent, so all must fit at once.
  if (!can_run(p) || tiles * side > 128 * gpu.sms) return {};
  const int splits = sm90::splits_for(tiles, p.k, gpu);
  const double waves = double(tiles) * splits / gpu.sms,
               bytes =
                   2. * (int64_t{p.rows} + p.n) * p.k + 1. * p.rows * p.n * size_of(p.out.dtype);
  const double memory = bytes / (kBytesPerMicrosecond * gpu.memory_speed),
               sms =
                   std::max(waves, 1.) * 2 * (width + side) * p.k / splits / kSmBytesPerMicrosecond;
  return {3 + width * side / 8192. + std::max(memory, sms),
          {.cluster = splits, .stages = sm90::kSplitStages},
          double(width),
          waves,
          memory > sms ? "memory" : "the SMs"};
}

}  // namespace gmg
