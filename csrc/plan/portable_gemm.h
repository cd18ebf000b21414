// What the planners of the grouped and the gathering GEMMs know of portable/grouped/.
#pragma once

#include "core/grouped_gemm.h"

namespace gmg {

bool suits_portable_gemm(const GroupedGemm& problem);
GemmSchedule portable_schedule(const GroupedGemm& problem, int weight_rows, int tokens,
                               const Gpu& gpu);

}  // namespace gmg
