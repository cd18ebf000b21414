// How Hopper's GEMM uses memory and L2 where the groups have few rows. The figures are measured.
#pragma once

#include "kernels/gemm_model.h"

namespace gmg {

// Sets how w is loaded and how tiles are drawn, once `s` has its tiling and its stages.
void schedule_traffic(const GemmKernel& kernel, const GemmProblem& p, const GpuSpec& gpu,
                      GemmSchedule& s);

Striping striping_of(const GemmKernel& kernel, const GemmProblem& p, const GpuSpec& gpu);

}  // namespace gmg
