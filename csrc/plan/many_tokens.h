// The layer's chain of kernels for many rows an expert: the router, selection, a stable sort of the
// slots, gate and up with the activation, down, and the sum of each token's slots.
#pragma once

#include "core/layer.h"
#include "core/rows.h"
#include "plan/arena.h"

namespace gmg {

// Whether this chain can run the problem, and is the faster.
bool prefers_many_tokens(const LayerProblem& problem, const Gpu& gpu);

// Whether it would quantise the activations, and multiply FP8 by FP8.
bool multiplies_in_fp8(const LayerProblem& problem, const Gpu& gpu);

int64_t many_tokens_bytes(const LayerProblem& problem, int tokens);
// Returns where later kernels find the routing.
SlotSource run_many_tokens(const LayerProblem& problem, const Stream& stream);

// The mean over all experts, on this GPU or not.
int64_t rows_of_expert(const LayerProblem& problem);

SortedRows take_sorted_rows(Arena& arena, int64_t slots, int experts);

}  // namespace gmg
