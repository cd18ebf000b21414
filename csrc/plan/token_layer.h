// Whether a layer of one token runs as one kernel, and how that kernel cuts it up.
#pragma once

#include "core/token_layer.h"

namespace gmg {

// Fills in `layer`. Returns null where the problem needs, or is faster with, a kernel for each
// GEMM.
const TokenKernel* plan_token_layer(const LayerProblem& problem, const Gpu& gpu, TokenLayer& layer);

}  // namespace gmg
