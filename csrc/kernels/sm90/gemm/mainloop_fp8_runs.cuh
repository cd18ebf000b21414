// The main loop of a weight's gradient in FP8, where each stage has a scale for each row of x and
// for each row of w. It divides the work as mainloop_fp8_block.cuh does, but a sum takes two
// instructions to scale, and those set the pace.
#pragma once

#include "kernels/shared/column_scales.cuh"
#include "kernels/sm90/gemm/block.cuh"

namespace gmg::sm90::gemm {

template <class S>
struct Fp8RunMainloop : Block<S> {
  using B = Block<S>;
  using B::p, B::s;
  static constexpr int kColumns = S::kWeightRows;
  static constexpr int kEarly = 2;  // fours of scale words that fit in registers beside a product

  const int warpgroup, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const typename S::template Epilogue<S> epilogue{*this, warp};
  const uint32_t of_x =
                     kept(S::kXScalesAt + 4 * scale_word_of(threadIdx.x / 32 * 16 + lane_id() / 4)),
                 of_w = kept(S::kScalesAt + lane_id() % 4 * 16);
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
    const auto of_rows = load_shared<uint2>(stage + of_x);
    const bool odd = lane_id() / 4 % 2;
    float rows[] = {unpack_scale(of_rows.x, odd), unpack_scale(of_rows.y, odd)};
    this->advance(at);
    Words<4> words[kColumns / 32];
#pragma unroll
    for (int i = 0; i < kEarly; ++i)
      words[i] = load_shared<Words<4>>(stage + of_w + 64 * i), pin(words[i].word);
    pin(rows);
    cute::warpgroup_wait<0>();
    pin(product[0]);
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      if (i % 16 == 0 && i / 16 >= kEarly)
        words[i / 16] = load_shared<Words<4>>(stage + of_w + 4 * i);
      sum[i] += product[0][i] * unpack_scale(words[i / 16][i / 4 % 4], i % 2) * rows[i / 2 % 2];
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
