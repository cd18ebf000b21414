// The layer's path of kernels for few rows an expert. It takes every shape, format and alignment.
//
// One token takes three launches: the router; gate and up, which selects for itself; and down,
// which also sums. More tokens add a kernel that sums, and unless the GEMMs route them, one that
// selects and groups. For a few tokens with small quantised experts, all after the router is one.
#pragma once

#include "kernels/layer.h"

namespace gmg {

int64_t decode_bytes(const LayerProblem& problem, int tokens);
// Returns where later kernels find the routing.
SlotSource run_decode(const LayerProblem& problem, const Stream& stream);

}  // namespace gmg
