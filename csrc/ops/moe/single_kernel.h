// Whether a layer of one token runs as one kernel, and how that kernel cuts it up.
#pragma once

#include "kernels/single_kernel.h"

namespace gmg {

// Fills in `layer`. Returns null where the problem needs, or is faster with, a kernel for each
// GEMM.
const SingleKernel* plan_single_kernel(const LayerProblem& problem, const GpuSpec& gpu,
                                       SingleLayer& layer);

}  // namespace gmg
