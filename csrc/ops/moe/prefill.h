// The layer's path of kernels for many rows an expert: the router, selection, a stable sort of the
// slots, gate and up with the activation, down, and the sum of each token's slots.
#pragma once

#include "kernels/layer.h"
#include "kernels/rows.h"
#include "ops/moe/arena.h"

namespace gmg {

// Whether this path can run the problem, and is the faster.
bool prefers_prefill(const LayerProblem& problem, const GpuSpec& gpu);

// Whether it would quantise the activations, and multiply FP8 by FP8.
bool multiplies_in_fp8(const LayerProblem& problem, const GpuSpec& gpu);

int64_t prefill_bytes(const LayerProblem& problem, int tokens);
// Returns where later kernels find the routing.
SlotSource run_prefill(const LayerProblem& problem, const Stream& stream);

// The mean over all experts, on this GPU or not.
int64_t rows_of_expert(const LayerProblem& problem);

SortedRows take_sorted_rows(Arena& arena, int64_t slots, int experts);

}  // namespace gmg
