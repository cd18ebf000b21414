// The main loop of a weight's gradient in FP8, where each stage has a scale for each row of x and
// for each row of w. It divides the work as mainloop_fp8_block.cuh does, but a sum takes two
// instructions to scale, and those set the pace.
#pragma once

#include "kernels/sm90/gemm/block.cuh"

namespace gmg::sm90::gemm {

template <class S>
struct Fp8RunMainloop : Block<S> {
  using B = Block<S>;
  using B::p, B::s;
  static constexpr int kColumns = S::kWeightRows;
  static constexpr int kEarly = 5;  // pairs of scales that fit in registers beside a product

  const int warpgroup, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const typename S::template Epilogue<S> epilogue{*this, warp};
  const uint32_t of_x = kept(S::kXScalesAt + 4 * (threadIdx.x / 32 * 16 + lane_id() / 4)),
                 of_w = kept(S::kScalesAt + lane_id() % 4 * 8);
  PipelineState at{};
  float sum[kColumns / 2] = {}, product[1][kColumns / 2] = {};

  __device__ __forceinline__ void start() {
    // Where ptxas can see that a product overwrites its registers, it moves them about and spills.
    const bool never = s.stages == 0;
    const uint32_t stage = this->operand_address(at);
    this->wait_for(at);
    start_product<typename S::Element, kColumns, true, true>(
        product, stage + (S::kWBytes + warpgroup * kBoxBytes) / 16, stage, never);
  }

  // Adds the product that is under way to the sums, and returns its stage. That may be released
  // only by an instruction that waits for the sums, since an arrival can overtake the scales'
  // loads.
  __device__ __forceinline__ uint32_t add() {
    const uint32_t used = at.stage, stage = this->address(at);
    const float rows[] = {load_shared<float>(stage + of_x), load_shared<float>(stage + of_x + 32)};
    this->advance(at);
    float early[2 * kEarly];
#pragma unroll
    for (int b = 0; b < kEarly; ++b) {
      const auto two = load_shared<float2>(stage + of_w + 32 * b);
      early[2 * b] = two.x, early[2 * b + 1] = two.y;
    }
    pin(early);
    cute::warpgroup_wait<0>();
    pin(product[0]);
#pragma unroll
    for (int b = 0; b < kColumns / 8; ++b) {
      const auto two = b < kEarly ? float2{early[2 * b], early[2 * b + 1]}
                                  : load_shared<float2>(stage + of_w + 32 * b);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sum[4 * b + i] += product[0][4 * b + i] * (i % 2 ? two.y : two.x) * rows[i / 2];
    }
    pin(sum);
    return used;
  }

  __device__ __forceinline__ void run() {
    this->for_each_tile([&](const Tile& tile, uint32_t) __attribute__((always_inline)) {
      const int stages = B::stages_of(tile);
      if (64 * warpgroup >= tile.rows) {
#pragma unroll 1
        for (int i = 0; i < stages; ++i, this->advance(at))
          this->wait_for(at), this->release(at.stage);
        return;
      }
      uint32_t used = 0;
#pragma unroll 1
      for (int i = 0; i < stages; ++i) {
        start();
        if (i > 0) this->release(used);
        used = add();
      }
      epilogue.write(tile, sum);
      if (stages > 0) this->release(used);
    });
    cute::tma_store_wait<0>();
  }
};

}  // namespace gmg::sm90::gemm
