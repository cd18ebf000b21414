// Computes a token's result again in FP32, where the FP16 layer overflowed.

#include <cstddef>

#include "kernels/portable/overflow/block.cuh"

namespace gmg {
namespace {

using namespace overflow;

// Selection borrows the vectors' memory.
static_assert(offsetof(Memory, choices) >= 3 * sizeof(float) * kMaxExperts);

__device__ __forceinline__ void add_slot(const Block& block, int token, const Choice& choice,
                                         Range columns) {
  Memory& memory = block.memory;
  const float weight = block.weight_after(choice);
  block.for_units(token, choice.expert, [&](const Units& units) {
    for (int i = threadIdx.x; i < units.count; i += kThreads) {
      memory.h[i] = weight * activate(units.activation, block.input(units, i, false, choice),
                                      block.input(units, i, true, choice));
    }
    __syncthreads();
    block.add_product(memory.total, block.down.weights, choice.expert, columns, units, false,
                      memory.h);
  });
  const int64_t first = int64_t{choice.expert} * block.hidden + columns.first;
  for (int i = threadIdx.x; i < columns.count; i += kThreads)
    memory.total[i] += weight * read_float_or(block.down.bias, first + i, 0.f);
}

__global__ void __launch_bounds__(kThreads)
    repair_results(const __grid_constant__ SkinnyGemm up, const __grid_constant__ SkinnyGemm down,
                   const Array out) {
  extern __shared__ __align__(16) uint8_t shared[];
  const Block block{up, down, *reinterpret_cast<Memory*>(shared)};
  block.for_overflowed(
      [&](int token, const Searchers& searchers) {
        return searchers.finds_overflow(out.data, int64_t{token} * block.hidden, block.hidden);
      },
      [&](int token) {
        if (!block.is_finite(up.x, token)) return;
        if (!block.set_choices(block.warp == 0 ? route_token(up.slots, token, shared) : Choice{}))
          return;
        block.sum_into(out, token, [&](Range columns) {
#pragma unroll 1
          for (int place = 0; place < block.top_k; ++place) {
            if (const Choice choice = block.memory.choices[place]; choice.expert >= 0)
              add_slot(block, token, choice, columns);
          }
        });
      });
}

}  // namespace

void add_overflow_repair(const SkinnyGemm& up, const SkinnyGemm& down, Array out, Plan& plan) {
  plan.add("repair_results", repair_results, grid_for(up.slots.tokens, plan.gpu), up, down, out);
}

}  // namespace gmg
