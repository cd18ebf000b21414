// Sums the slots of many tokens, a block for each 512 columns of a token.

#include "kernels/layer.h"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/epilogue/combine.cuh"

namespace gmg {
namespace {

constexpr int kThreads = 128, kColumns = 4 * kThreads;

// The table is complete before the down projection starts, so it is read ahead of the wait.
__global__ void __launch_bounds__(kThreads)
    combine_slots(const __grid_constant__ SkinnyGemm down, Array out, Divisor column_blocks) {
  const int token = column_blocks.divide(blockIdx.x);
  const SlotSum sum(down, token);
  launch_dependents();
  grid_dependency_wait();
  sum.write(out, (blockIdx.x - token * column_blocks.value) * kColumns + 4 * threadIdx.x,
            down.weights.rows);
}

}  // namespace

void add_combine(const SkinnyGemm& down, Array out, Plan& plan) {
  const Divisor column_blocks(ceil_div(down.weights.rows, kColumns));
  const int blocks = down.slots.tokens * column_blocks.value;
  plan.add("combine_slots", combine_slots,
           {.blocks = blocks,
            .threads = kThreads,
            .shared_bytes = spreading_bytes(blocks, plan.gpu),
            .pdl = true},
           down, out, column_blocks);
}

}  // namespace gmg
