// Kernel choice and scheduling for the GEMMs that gather.
#pragma once

#include "core/fused_gemm.h"
#include "core/rows.h"

namespace gmg {

// Whether the weights have FP4's scales, in rows that TMA can load.
bool has_aligned_scales(const Weights& weights);

// `rows` sorted rows at most, times the weights. The caller fills in x's address and the result.
GroupedGemm gemm_over(const SortedRows& sorted, int rows, const Weights& weights, DType dtype);

// Null where none can run the problem.
const FusedKernel* find_fused_kernel(const GroupedGemm& problem, const Gpu& gpu);

void run_fused_gemm(const GroupedGemm& problem, const Fusion& fusion, const Stream& stream);

// Two GEMMs on 16-bit rows, of which the second reads the first's result; see `Relay`.
bool gains_by_relay(const GroupedGemm& second, const Gpu& gpu);
void run_relay(const GroupedGemm& first, Fusion fusion, const GroupedGemm& second, int* counters,
               const Stream& stream);

}  // namespace gmg
