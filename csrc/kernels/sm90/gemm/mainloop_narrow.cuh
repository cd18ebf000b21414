// The main loop for few rows of 16-bit x by 4-bit weights. Dequantising is then nearly all of the
// work, and latency would bind it, so four consumer warpgroups each take one box of w.
//
// The sums have the bits of mainloop_dequant.cuh's.
#pragma once

#include "kernels/sm90/gemm/one_box.cuh"
#include "kernels/sm90/gemm/tile_loop.cuh"

namespace gmg::sm90::gemm {

template <class S>
struct NarrowMainloop : Block<S> {
  using B = Block<S>;
  using B::p, B::s;
  using T = typename S::Element;
  using Format = typename S::Format;
  using Box = float[S::kTokens / 2];

  const int warpgroup;
  PipelineState at{};

  // It dequantises two chunks of 32 values while the tensor cores work on the two before. A last
  // stage that is not `Whole` takes only those that exist, without that overlap.
  template <int N, bool Whole>
  __device__ __forceinline__ void multiply_stage(Box& sum, int k, int k_end, uint32_t weights,
                                                 const RowScales<S> (&rows)[2]) {
    const uint32_t stage = this->address(at), x = this->operand_address(at) + S::kWBytes / 16;
    const StagedScales staged[] = {rows[0].staged(stage, k), rows[1].staged(stage, k)};
    GroupScales<T, Format, 2> scales{};
    this->wait_for(at);
#pragma unroll(Whole ? S::kStageK / 64 : 1)
    for (uint32_t pair = 0; 64 * pair < (Whole ? S::kStageK : k_end - k); ++pair) {
      const Words<4> codes = load_matrices(stage + (weights ^ 32 * pair));
      scales.read(
          p.w.scale_groups, [&](int r) { return staged[r]; }, pair,
          !S::kCopiesScales || s.loads_scales);
      if (Whole && pair >= 2) cute::warpgroup_wait<1>();
      e2m1::Pairs a[4];
      with_quickest(scales, [&](const auto& own) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          a[i] = own.dequantize(i % 2, MultipliedWord{codes[i]}, 2 * pair + i / 2);
      });
#pragma unroll
      for (e2m1::Pairs& values : a) pin(values.pair);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 4; ++i)
        multiply_pairs<T, N>(sum, a[i & 2], a[i | 1], x + pair * (s.tokens * 128 / 16), i);
      cute::warpgroup_commit_batch();
      if (!Whole) cute::warpgroup_wait<0>();
    }
    if (Whole) cute::warpgroup_wait<0>();
    this->release(at.stage), this->advance(at);
  }

  template <int N>
  __device__ __forceinline__ void accumulate(Box& sum, const Tile& tile, uint32_t weights,
                                             const RowScales<S> (&rows)[2]) {
    int k = tile.k_begin;
#pragma unroll 1
    for (; k + S::kStageK / 2 < tile.k_end; k += S::kStageK)
      multiply_stage<N, true>(sum, k, tile.k_end, weights, rows);
    if (k < tile.k_end) multiply_stage<N, false>(sum, k, tile.k_end, weights, rows);
#pragma unroll
    for (int i = 0; i < N / 2; ++i) cute::warpgroup_fence_operand(sum[i]);
  }

  __device__ __forceinline__ void run() {
    const OneBoxLane<S> lane{*this};
    const uint32_t weights = lane.weights();
    const RowScales<S> rows[] = {lane.scales(0), lane.scales(1)};
    consume_tiles(*this, warpgroup, at,
                  [&]<int N>(Box(&sum)[1], const Tile& tile) __attribute__((always_inline)) {
                    accumulate<N>(sum[0], tile, weights, rows);
                  });
  }
};

}  // namespace gmg::sm90::gemm
