// Kernel choice and scheduling for the grouped GEMM.
#pragma once

#include "core/grouped_gemm.h"
#include "core/plan.h"

namespace gmg {

// Fills in all that follows from the weights and from x's dtype.
void set_weights(GroupedGemm& problem, const Weights& weights);

// For a layer's GEMMs, whose results the next kernel reads.
void choose_l2_hints(const GroupedGemm& problem, GemmSchedule& schedule);

// The time on the kernel that would run, or kUnsupported.
double estimated_microseconds(const GroupedGemm& problem, const Gpu& gpu);

void run_grouped_gemm(const GroupedGemm& problem, const Stream& stream);
Plan explain_grouped_gemm(const GroupedGemm& problem, const Gpu& gpu);

}  // namespace gmg
