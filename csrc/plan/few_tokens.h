// The layer's chain of kernels for few rows an expert. It takes every shape, format and alignment.
//
// One token takes three launches: the router; gate and up, which selects for itself; and down,
// which also sums. With small quantised experts the last two are one. More tokens add a kernel that
// selects and groups, and one that sums.
#pragma once

#include "core/layer.h"

namespace gmg {

int64_t few_tokens_bytes(const LayerProblem& problem, int tokens);
void run_few_tokens(const LayerProblem& problem, const Stream& stream);

}  // namespace gmg
