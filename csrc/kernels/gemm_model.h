// What the GEMM's cost models share. The rates are those of an H100 under load.
#pragma once

#include "common/row_load.h"
#include "kernels/gemm.h"

namespace gmg {

// What the host can guess of the groups, whose true sizes stay on the device.
struct GroupLoad {
  double groups, rows, k;  // those that have work, and the means for one of them
  int likely_max_rows;
  bool ragged;

  explicit GroupLoad(const GemmProblem& p)
      : groups(std::max(p.groups, 1)),
        rows(p.rows),
        k(p.split == Split::kK ? p.k / groups : p.k),
        likely_max_rows(p.rows),
        ragged(p.split == Split::kRows && p.groups > 1) {
    if (!ragged) return;
    const RowLoad load{p.likely_rows(), p.groups, p.likely_rows()};
    groups = load.busy_experts, rows = load.rows / groups, likely_max_rows = load.likely_max;
  }
};

// What every fused kernel needs: whole chunks of 16 bytes, and lines that 32 bits can step over.
// Some dequantise weights that come in `halves` of such chunks.
inline bool suits_fusion(const GemmProblem& p, bool halves = false) {
  const auto has_lines = [](const Operand& of, int bytes) {
    return of.has_aligned_lines(bytes) && of.line_stride() > 0 && of.line_stride() <= UINT32_MAX;
  };
  const int k_unit = !p.dequantizes() ? 16 / size_of(p.dtype) : halves ? 16 : 32;
  return p.groups > 0 && p.rows > 0 && p.n > 0 && p.k > 0 && p.n % 8 == 0 && has_lines(p.x, 16) &&
         has_lines(p.w, halves && p.w.spec.bits == 4 ? 8 : 16) &&
         (p.split == Split::kK ? p.rows % 8 : p.k % k_unit) == 0;
}

// `mainloop(width, stages)` gives the clocks of one tile's main loop.
template <class Mainloop>
GemmEstimate timed(const GemmKernel& kernel, const GemmProblem& p, const GroupLoad& load,
                   const GemmSchedule& s, const GpuSpec& gpu, Mainloop mainloop) {
  constexpr double kClocksPerMicrosecond = 1700, kBytesPerMicrosecond = 3.05e6, kStart = 5;
  const int size = size_of(p.dtype);
  const double across =
      load.ragged ? std::max(1., load.rows / s.tokens + 0.5) : std::ceil(load.rows / s.tokens);
  const double width = load.ragged
                           ? std::max<double>(kernel.step, (load.rows + kernel.step / 2) / across)
                           : round_up(int(load.rows), kernel.step) / across;
  const double waves = load.groups * across * s.n_blocks * s.cluster / gpu.sms;
  const double stages = p.split == Split::kK ? load.k * size / kGemmStageK + 0.6
                                             : ceil_div(int64_t{p.k} * size, kGemmStageK);
  const double loop = mainloop(width, stages), storing = 300 + kernel.weight_rows * width / 24;
  const bool stores_meanwhile = kernel.consumers != Consumers::kCooperative;
  const double tile = stores_meanwhile ? std::max(loop + 100, storing) : loop + storing;
  const double rounds = load.ragged && waves > 1 ? waves + 0.5 : std::ceil(waves);

  const double bytes =
      load.groups * p.n * load.k * (kernel.spec.bits / 8.) +
      load.groups * load.rows * load.k * size +
      double(load.ragged ? p.likely_rows() : p.out_rows()) * p.n * size_of(p.out.dtype);
  const double sms = (rounds * tile + storing) / kClocksPerMicrosecond,
               memory = bytes / (kBytesPerMicrosecond * gpu.memory_speed);
  return {kStart + std::max(sms, memory) + 0.1 * std::min(sms, memory), s, width, waves,
          memory > sms                             ? "memory"
          : kernel.producer == Producer::kElements ? "unaligned loads"
                                                   : "the SMs"};
}

}  // namespace gmg
