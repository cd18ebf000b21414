// The main loop with both operands in shared memory. Two consumer warpgroups share each tile, or
// take tiles in turn so that one's epilogue hides behind the other's products.
#pragma once

#include "kernels/sm90/gemm/block.cuh"

namespace gmg::sm90::gemm {

template <class S>
struct DenseMainloop : Block<S> {
  using B = Block<S>;
  using B::memory, B::p, B::s, B::release;
  using Accumulators = float[S::kRowTiles][S::kTokens / 2];

  const int warpgroup;
  PipelineState at{};
  uint32_t place_of_scales = 0;

  template <int N, class Registers>
  __device__ __forceinline__ void start(Registers& sum, bool adds) {
    const uint32_t stage = this->operand_address(at);
    this->wait_for(at);
    start_product<typename S::Element, N, S::kWMajorK, S::kXMajorK>(
        sum, stage + (S::kPingPong ? 0 : warpgroup * S::kWBytes / 32), stage + S::kWBytes / 16,
        adds);
  }

  __device__ __forceinline__ void pass_turn() const {
    if (S::kPingPong && lane_id() == 0) memory.turn[warpgroup ^ 1].arrive();
  }

  template <int N, class Registers>
  __device__ __forceinline__ static void settle(Registers& sum) {
    cute::warpgroup_wait<0>();
#pragma unroll
    for (int i = 0; i < S::kRowTiles * N / 2; ++i)
      cute::warpgroup_fence_operand(sum[i / (N / 2)][i % (N / 2)]);
  }

  template <int N>
  __device__ __forceinline__ void accumulate(Accumulators& sum, int stages) {
    uint32_t previous = 0;
    int i = 0;
#pragma unroll 1
    do {
      start<N>(sum, true);
      cute::warpgroup_wait<1>();
      if (i > 0) release(previous);
      previous = at.stage;
      this->advance(at);
    } while (++i < stages);
    pass_turn();
    settle<N>(sum);
    release(previous);
  }

  // Adds one stage's sums to the tile's, each times scale(j). The tensor cores serve the other
  // warpgroup meanwhile.
  template <int N, class Scale>
  __device__ __forceinline__ void add_stage(Accumulators& sum, Scale scale) {
    static_assert(S::kRowTiles == 1 && !S::kPingPong);
    float part[1][N / 2] = {};
    start<N>(part, false);
    asm volatile("" ::: "memory");
    const uint32_t used = at.stage;
    this->advance(at);
    settle<N>(part);
    release(used);
#pragma unroll
    for (int j = 0; j < N / 2; ++j) sum[0][j] += part[0][j] * scale(j);
  }

  template <int N>
  __device__ __forceinline__ void promote(Accumulators& sum, const Tile& tile, int stages) {
    if constexpr (!S::kFp8) {  // dequantised weights, whose blocks are two stages long
      const int n = tile.n + threadIdx.x % 256 / 32 * 16 + lane_id() / 4;
      const float *top = p.w.block_scale(tile.group, min(n, p.n - 1), 0),
                  *bottom = p.w.block_scale(tile.group, min(n + 8, p.n - 1), 0);
#pragma unroll 1
      for (int i = 0; i < stages; ++i) {
        const float scales[] = {__ldg(top + i / 2), __ldg(bottom + i / 2)};
        add_stage<N>(sum, [&](int j) { return scales[j / 2 % 2]; });
      }
    } else if (this->has_block_scales()) {
#pragma unroll 1
      for (; stages > 0; stages -= B::kBatch) {
        const float* scales =
            memory.block_scales[0] + this->take_batch(place_of_scales) / 4 + 4 * (lane_id() % 4);
#pragma unroll 1
        for (int count = min(stages, B::kBatch); count > 0; --count, scales += B::kScalePitch) {
          add_stage<N>(sum, [&](int j) {
            return __uint_as_float(load<Words<4>>(scales + j / 8 * 16)[j / 4 % 2 * 2 + j % 2]);
          });
        }
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < stages; ++i) add_stage<N>(sum, [](int) { return 1.f; });
    }
  }

  __device__ __forceinline__ void run() {
    typename S::template Epilogue<S> epilogue(*this, warpgroup);
    this->for_each_tile([&](const Tile& tile, uint32_t i) __attribute__((always_inline)) {
      const int stages = B::stages_of(tile);
      if (S::kPingPong && i % 2 != warpgroup) return this->skip(at, stages);
      Accumulators sum = {};
      pin_all(sum);
      epilogue.prepare(tile);
      if constexpr (S::kPingPong) memory.turn[warpgroup].wait((i / 2 + !warpgroup) % 2);
      if (stages == 0) {
        pass_turn();
      } else {
        with_width<S::kStep, S::kTokens, S::kStep>(tile.rows,
                                                   [&]<int N>() __attribute__((always_inline)) {
                                                     if constexpr (S::kPromotes) {
                                                       promote<N>(sum, tile, stages);
                                                     } else {
                                                       accumulate<N>(sum, stages);
                                                     }
                                                   });
      }
      epilogue.write(tile, sum);
    });
    epilogue.finish();
  }
};

}  // namespace gmg::sm90::gemm
