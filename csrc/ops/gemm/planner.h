// Kernel choice and scheduling for the grouped GEMM.
#pragma once

#include "common/plan.h"
#include "kernels/gemm.h"

namespace gmg {

// `GemmSchedule::cluster group`, given the rest of the schedule and the step of the tiles' widths.
int cluster_group_for(const GemmProblem& p, const GemmSchedule& s, int step);

// Fills in all that follows from the weights and from x's dtype.
void set_weights(GemmProblem& problem, const Weights& weights);

// Whether L2 should give up the weights first, in a layer's GEMM, whose result the next one reads.
bool streams_weights(const GemmProblem& problem, int tile_rows);

// The time on the kernel that would run, or kUnsupported.
double estimated_microseconds(const GemmProblem& problem, const GpuSpec& gpu);

void run_grouped_gemm(const GemmProblem& problem, const Stream& stream);
Plan explain_grouped_gemm(const GemmProblem& problem, const GpuSpec& gpu);

}  // namespace gmg
