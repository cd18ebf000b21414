// The main loop for 16-bit x by quantised weights whose rows are the sum's k.
//
// It overlaps dequantising and multiplying as mainloop_dequant.cuh does. A warp has 32 adjacent
// columns, and a lane four of them: column 4g + 2t + h is its row g + 8h in box t. A lane's pairs
// then come out in the order of k, so x needs no permuting.
#pragma once

#include "kernels/shared/formats/transposed.cuh"
#include "kernels/sm90/gemm/tile_loop.cuh"
#include "kernels/transposed_scales.h"

namespace gmg::sm90::gemm {

template <class S>
struct TransposedMainloop : Block<S> {
  using B = Block<S>;
  using B::p, B::s;
  using T = typename S::Element;
  using Format = typename S::Format;
  using Accumulators = float[2][S::kTokens / 2];
  static constexpr bool kFourBit = Format::kBits == 4;

  const int warpgroup;
  PipelineState at{};

  // A lane's share of 32 of k: for each eight, its two rows.
  struct Chunk {
    Words<4> codes, odd_codes, scales, offsets;

    __device__ __forceinline__ Chunk(uint32_t weights, uint32_t own_scales, int chunk) {
      weights += chunk * 32 * 128, own_scales += chunk * 64;
      if constexpr (kFourBit) {
        codes = load_matrices<true>(weights);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          codes[i] = load_shared<uint32_t>(weights + i * 8 * 128);
          odd_codes[i] = load_shared<uint32_t>((weights ^ (128 + 16)) + i * 8 * 128);
        }
      }
      scales = load_shared<Words<4>>(own_scales);
      if constexpr (Format::kFloatScales)
        offsets = load_shared<Words<4>>(own_scales + 2 * ScaleBlocks::kRows);
    }

    __device__ __forceinline__ e2m1::Pairs values(int i) const {
      if constexpr (kFourBit) {
        return dequantize_transposed<T, Format>(codes[i], scales[i],
                                                Format::kFloatScales ? offsets[i] : 0);
      } else {
        return dequantize_transposed<T, Format>(uint2{codes[i], odd_codes[i]}, scales[i], 0);
      }
    }
  };

  template <int N>
  __device__ __forceinline__ void accumulate(Accumulators& sum, int stages) {
    const ScaleBlocks blocks(p.w);
    const uint32_t lane = thread_number() % 32, column = thread_number() / 32 * 32 + lane / 4 * 4;
    const uint32_t weights = kept(kFourBit ? swizzled(lane, column / 32 * 16)
                                           : column / 128 * S::kStageK * 128 +
                                                 swizzled(lane % 4 * 2, column % 128)),
                   scales = kept(S::kScalesAt + (column >> blocks.log_group) * blocks.line_bytes +
                                 lane % 4 * 16);
#pragma unroll 1
    do {
      const uint32_t used = at.stage, stage = this->address(at),
                     x = this->operand_address(at) + S::kWBytes / 16;
      this->wait_for(at);
      Chunk next(stage + weights, stage + scales, 0);
#pragma unroll
      for (int chunk = 0; chunk < 4; ++chunk) {
        if (chunk >= 2) cute::warpgroup_wait<1>();
        e2m1::Pairs a[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = next.values(i), pin(a[i].pair);
        if (chunk < 3) next = Chunk(stage + weights, stage + scales, chunk + 1);
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int t = i % 2, step = i / 2;
          const e2m1::Pairs &low = a[2 * step], &high = a[2 * step + 1];
          start_from_registers<T, N>(
              sum[t],
              {low.pair[2 * t], low.pair[2 * t + 1], high.pair[2 * t], high.pair[2 * t + 1]},
              describe<true>(x + chunk / 2 * (s.tokens * 128 / 16) + chunk % 2 * 4 + 2 * step));
        }
        cute::warpgroup_commit_batch();
      }
      this->advance(at);
      cute::warpgroup_wait<0>();
      this->release(used);
    } while (--stages > 0);
#pragma unroll
    for (int i = 0; i < N; ++i) cute::warpgroup_fence_operand(sum[i % 2][i / 2]);
  }

  __device__ __forceinline__ void run() {
    consume_tiles(*this, warpgroup, at,
                  [&]<int N>(Accumulators& sum, const Tile& tile)
                      __attribute__((always_inline)) { accumulate<N>(sum, B::stages_of(tile)); });
  }
};

}  // namespace gmg::sm90::gemm
