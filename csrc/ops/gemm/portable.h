// What the planners of the grouped and the gathering GEMMs know of portable/grouped/.
#pragma once

#include "kernels/gemm.h"

namespace gmg {

bool suits_portable_gemm(const GemmProblem& problem);
GemmSchedule portable_schedule(const GemmProblem& problem, int weight_rows, int tokens,
                               const GpuSpec& gpu);

}  // namespace gmg
