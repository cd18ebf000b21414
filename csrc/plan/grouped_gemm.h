// Kernel choice and scheduling for the grouped GEMM.
#pragma once

#include "core/grouped_gemm.h"
#include "core/plan.h"

namespace gmg {

// `GemmSchedule::crew`, given the rest of the schedule and the step of the tiles' widths.
int crew_for(const GroupedGemm& p, const GemmSchedule& s, int step);

// Fills in all that follows from the weights and from x's dtype.
void set_weights(GroupedGemm& problem, const Weights& weights);

// Whether L2 should give up the weights first, in a layer's GEMM, whose result the next one reads.
bool streams_weights(const GroupedGemm& problem, int tile_rows);

// The time on the kernel that would run, or kUnsupported.
double estimated_microseconds(const GroupedGemm& problem, const Gpu& gpu);

void run_grouped_gemm(const GroupedGemm& problem, const Stream& stream);
Plan explain_grouped_gemm(const GroupedGemm& problem, const Gpu& gpu);

}  // namespace gmg
