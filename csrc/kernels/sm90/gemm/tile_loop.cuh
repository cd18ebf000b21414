// What the main loops that dequantise share.
#pragma once

#include "kernels/sm90/gemm/block.cuh"

namespace gmg::sm90::gemm {

// Starts the product of the `step`-th 16 of 64 K-permuted values, which lie at `x`. `top` has row g
// of their chunk of 32, and `bottom` row g + 8.
template <class T, int N, int Registers>
__device__ __forceinline__ void multiply_pairs(float (&sum)[Registers], const e2m1::Pairs& top,
                                               const e2m1::Pairs& bottom, uint32_t x, int step) {
  const int j = step % 2 * 2;
  start_from_registers<T, N>(sum,
                             {top.pair[j], bottom.pair[j], top.pair[j + 1], bottom.pair[j + 1]},
                             describe<true>(x + 2 * step));
}

// Calls `accumulate.template operator()<N>(sum, tile)` for each tile, with its width as N. A
// warpgroup whose rows of w lie past the last only keeps its place `at` in the pipeline.
template <class S, class Accumulate>
__device__ __forceinline__ void consume_tiles(const Block<S>& block, int warpgroup,
                                              PipelineState& at, Accumulate accumulate) {
  typename S::template Epilogue<S> epilogue(block, warpgroup);
  block.for_each_tile([&](const Tile& tile, uint32_t) __attribute__((always_inline)) {
    float sum[S::kRowTiles][S::kTokens / 2] = {};
    pin_all(sum);
    epilogue.prepare(tile);
    if (tile.n + 64 * S::kRowTiles * warpgroup >= block.p.n) [[unlikely]] {
      block.pass_over(at, Block<S>::stages_of(tile));
    } else {
      with_width<S::kStep, S::kTokens, S::kStep>(tile.rows,
                                                 [&]<int N>() __attribute__((always_inline)) {
                                                   accumulate.template operator()<N>(sum, tile);
                                                 });
    }
    epilogue.write(tile, sum);
  });
}

}  // namespace gmg::sm90::gemm
