// Sums the slots of many tokens, a block for each 512 columns of a token.

#include "kernels/layer.h"
#include "kernels/shared/device/l2_lines.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/epilogue/combine.cuh"

namespace gmg {
namespace {

constexpr int kThreads = 128, kColumns = 4 * kThreads;

// The table is complete before the down projection starts, so it is read ahead of the wait.
__global__ void __launch_bounds__(kThreads)
    combine_slots(const __grid_constant__ SkinnyGemm down, Array out, Divisor column_blocks,
                  bool discards) {
  const int token = column_blocks.divide(blockIdx.x);
  const SlotSum sum(down, token);
  launch_dependents();
  grid_dependency_wait();
  const int first = (blockIdx.x - token * column_blocks.value) * kColumns;
  sum.write(out, first + 4 * threadIdx.x, down.weights.rows);
  // Eight lanes have read the same line of each slot.
  const int column = first + threadIdx.x / 8 * 32, top_k = down.slots.rule.top_k;
  __syncwarp();
  if (!discards || column >= down.out_stride) return;
#pragma unroll 1
  for (int place = threadIdx.x % 8; place < top_k; place += 8)
    discard_line(static_cast<const float*>(down.out.data) +
                 (int64_t{token} * top_k + place) * down.out_stride + column);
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
           down, out, column_blocks, has_whole_lines(down.out.data, 4 * int64_t{down.out_stride}));
}

}  // namespace gmg
