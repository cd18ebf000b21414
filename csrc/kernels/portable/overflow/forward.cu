// Computes a token's result again in FP32, where the FP16 layer overflowed.

#include <cstddef>

#include "kernels/portable/overflow/block.cuh"

namespace gmg {
namespace {

using namespace overflow;

// Selection borrows the vectors' memory.
static_assert(offsetof(Memory, choices) >= 3 * sizeof(float) * kMaxExperts);

__device__ __forceinline__ void add_slot(const Block& block, const InputRow<__half>& x,
                                         const Choice& choice, Range columns) {
  Memory& memory = block.memory;
  const float weight = block.weight_after(choice);
  block.for_units(x, choice.expert, [&](const Units& units) {
    for (int i = threadIdx.x; i < units.count; i += kThreads) {
      memory.h[i] = weight * activate(units.activation, block.input(units, i, false, choice),
                                      block.input(units, i, true, choice));
    }
    __syncthreads();
    block.add_product(memory.total, block.down.weights, block.down_adapter, choice.expert, columns,
                      units, false, PlainRow<float>{memory.h});
  });
  const int64_t first = int64_t{choice.expert} * block.hidden + columns.first;
  for (int i = threadIdx.x; i < columns.count; i += kThreads)
    memory.total[i] += weight * read_float_or(block.down.bias, first + i, 0.f);
}

__device__ __forceinline__ void repair(const ResultRepair& p, const Block& block, int token) {
  const int group = token / p.x.rows;
  const InputRow<__half> x(p.x, group, token - group * p.x.rows);
  bool finite = true;
  for (int i = threadIdx.x; i < block.hidden; i += kThreads) finite &= isfinite(x[i]);
  if (!__syncthreads_and(finite)) return;
  Choice own{group, 1.f};
  if (block.warp == 0 && !p.counts.data) own = route_token(p.up.slots, token, &block.memory);
  if (!block.set_choices(own)) return;
  const float gate = p.gate.data ? gate_of<__half, false>(x, p.gate, block.hidden) : 1.f;
  block.sum_into(p.out, token, [&](Range columns) {
#pragma unroll 1
    for (int place = 0; place < block.top_k + p.shared; ++place) {
      const bool shared = place == block.top_k;
      const Choice choice = shared ? Choice{0, gate} : block.memory.choices[place];
      if (choice.expert >= 0)
        add_slot({shared ? p.shared_up : p.up, shared ? p.shared_down : p.down, block.memory,
                  shared ? nullptr : block.up_adapter, shared ? nullptr : block.down_adapter},
                 x, choice, columns);
    }
  });
}

__global__ void __launch_bounds__(kThreads, 1)
    repair_results(const __grid_constant__ ResultRepair p) {
  extern __shared__ __align__(16) uint8_t shared[];
  const Block block{p.up, p.down, *reinterpret_cast<Memory*>(shared), &p.up_adapter,
                    &p.down_adapter};
  block.for_overflowed(
      [&](int token, const Searchers& searchers) {
        if (p.counts.data && token % p.x.rows >= read_integer(p.counts, token / p.x.rows))
          return false;
        return searchers.finds_overflow(p.out.data, int64_t{token} * block.hidden, block.hidden);
      },
      [&](int token) { repair(p, block, token); });
}

}  // namespace

void add_overflow_repair(const ResultRepair& p, Plan& plan) {
  plan.add("repair_results", repair_results, grid_for(p.up.slots.tokens, plan.gpu), p);
}

}  // namespace gmg
