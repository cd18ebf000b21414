// Where each consumer warpgroup has one box of 64 rows of 4-bit weights, in lines of 128 bytes.
#pragma once

#include "kernels/sm90/gemm/gather.cuh"

namespace gmg::sm90::gemm {

// With a gate, a thread's rows g and g + 8 of wgmma's A are a gate and its up. This is its row
// g + 8r among rows in the weights' own order, where up's half lies `half` rows after gate's.
__device__ __forceinline__ uint32_t one_box_row(const Activation& activation, uint32_t warp,
                                                uint32_t g, uint32_t r, uint32_t half) {
  const uint32_t own = 8 * warp + g;
  return own + (activation.halves() ? r * half : activation.gated() ? own + r : 8 * (warp + r));
}

// Where a consumer's lane finds things in a stage.
template <class S>
struct OneBoxLane {
  const Block<S>& block;

  // Gate's boxes and up's take turns; see first_row.
  __device__ __forceinline__ uint32_t row(uint32_t g, uint32_t r) const {
    const Activation& activation = block.p.epilogue.activation;
    const uint32_t warp = threadIdx.x / 32;
    return one_box_row(activation, warp % 8, g, r, 64) + warp / 8 * 128;
  }

  // For a load of matrices that takes two chunks of 32 values, each of rows g and g + 8.
  __device__ __forceinline__ uint32_t weights() const {
    const uint32_t line = line_of(row(lane_id() % 8, lane_id() / 8 % 2), block.has_odd_rows());
    return kept(chunk_offset<128>(line, lane_id() / 16));
  }

  __device__ __forceinline__ RowScales<S> scales(uint32_t r, uint32_t k = 0) const {
    return {block, row(lane_id() / 4, r), k};
  }
};

}  // namespace gmg::sm90::gemm
