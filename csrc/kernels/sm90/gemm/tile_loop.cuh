// The loop over tiles of the main loops that dequantise, whose warpgroups each have two boxes of w.
#pragma once

#include "kernels/sm90/gemm/block.cuh"

namespace gmg::sm90::gemm {

// Calls `accumulate.template operator()<N>(sum, stages)` for each tile, with its width as N.
template <class S, class Accumulate>
__device__ __forceinline__ void consume_tiles(const Block<S>& block, int warpgroup,
                                              Accumulate accumulate) {
  typename S::template Epilogue<S> epilogue(block, warpgroup);
  block.for_each_tile([&](const Tile& tile, uint32_t) __attribute__((always_inline)) {
    float sum[2][S::kTokens / 2] = {};
    pin_all(sum);
    epilogue.prepare(tile);
    with_width<S::kStep, S::kTokens, S::kStep>(
        tile.rows, [&]<int N>() __attribute__((always_inline)) {
          accumulate.template operator()<N>(sum, Block<S>::stages_of(tile));
        });
    epilogue.write(tile, sum);
  });
}

}  // namespace gmg::sm90::gemm
