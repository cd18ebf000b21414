// Kernel choice and scheduling for the GEMMs that gather.
#pragma once

#include "kernels/fused_gemm.h"
#include "kernels/rows.h"

namespace gmg {

// Whether the weights have FP4's scales, in rows that TMA can load.
bool has_aligned_scales(const Weights& weights);

// `rows` sorted rows at most, times the weights. The caller fills in x's address and the result.
GemmProblem gemm_over(const SortedRows& sorted, int rows, const Weights& weights, DType dtype);

// Null where none can run the problem.
const FusedKernel* find_fused_kernel(const GemmProblem& problem, const GpuSpec& gpu);

void run_fused_gemm(const GemmProblem& problem, const Fusion& fusion, const Stream& stream);

// Two GEMMs on 16-bit rows, of which the second reads the first's result; see `Dependency`.
bool gains_by_overlap(const GemmProblem& second, const GpuSpec& gpu);
void run_overlapped(const GemmProblem& first, Fusion fusion, const GemmProblem& second,
                    int* counters, const Stream& stream);

}  // namespace gmg
