// What the GEMM that splits k can run, and at what cost on an H100.

#include "kernels/gemm_model.h"
#include "kernels/sm90/split_gemm/split_gemm.h"

namespace gmg {
namespace {

bool can_run(const GemmProblem& p) {
  return p.split == Split::kNone && p.groups == 1 && p.k > 0 && !p.fused && p.out_n_stride == 1 &&
         !p.epilogue.bias.data && !p.epilogue.accumulates && !p.batch_invariant;
}

}  // namespace

GemmEstimate estimate_split(const GemmKernel& kernel, const GemmProblem& p, const GpuSpec& gpu) {
  constexpr double kBytesPerMicrosecond = 3.1e6, kSmBytesPerMicrosecond = 7e4, kStart = 3;
  // Loads by elements take five times as long. But the skinny kernels then slow down too, which
  // their model ignores.
  constexpr double kByElements = 3;
  const int side = kernel.tokens, width = std::min(side, p.rows);
  const int64_t tiles = ceil_div(int64_t{p.rows}, side) * ceil_div(int64_t{p.n}, side);
  // Its blocks are not persistent, so all must fit at once.
  if (!can_run(p) || tiles > 128 / side * gpu.sms) return {};
  const int splits = sm90::splits_for(tiles, p.k, gpu);
  const double waves = double(tiles) * splits / gpu.sms;
  const double bytes = 2. * p.k * p.rows + p.n * (2. * p.k + 1. * p.rows * size_of(p.out.dtype)),
               of_block = 2. * (width + side) * p.k / splits;
  const bool by_tma = p.x.suits_tma() && p.w.suits_tma();
  const double memory = bytes / (kBytesPerMicrosecond * gpu.memory_speed),
               sms = std::max(waves, 1.) * of_block / kSmBytesPerMicrosecond *
                     (by_tma ? 1 : kByElements),
               adding = width * side / 8192.;
  return {kStart + adding + std::max(memory, sms),
          {.cluster = splits, .stages = sm90::kSplitStages},
          double(width),
          waves,
          memory > sms ? "memory"
          : by_tma     ? "the SMs"
                       : "unaligned loads"};
}

}  // namespace gmg
