// The two warpgroups that multiply. They share each tile, or take tiles in turn so that one's
// epilogue hides behind the other's products.
#pragma once

#include "sm90/grouped/epilogue.cuh"
#include "sm90/grouped/product.cuh"

namespace gmg::sm90::grouped {

template <class S, bool WMajorK, bool XMajorK>
struct Multiplier : Block<S> {
  using B = Block<S>;
  using B::memory, B::p, B::s, B::release, typename B::Position;
  using Sums = float[S::kRowTiles][S::kTokens / 2];

  const int team;
  Position at{};
  uint32_t scale_slot = 0;

  template <int N, class Registers>
  __device__ __forceinline__ void start(Registers& sum, bool adds) {
    const uint32_t stage = this->address(at) / 16 & 0x3FFF;
    memory.full[at.stage].wait(at.phase);
    start_product<typename S::Element, N, WMajorK, XMajorK>(
        sum, stage + (S::kAlternates ? 0 : team * S::kWBytes / 32), stage + S::kWBytes / 16, adds);
  }

  __device__ __forceinline__ void pass_turn() const {
    if (S::kAlternates && lane_id() == 0) memory.turn[team ^ 1].arrive();
  }

  template <int N, class Registers>
  __device__ __forceinline__ static void settle(Registers& sum) {
    cute::warpgroup_wait<0>();
#pragma unroll
    for (int i = 0; i < S::kRowTiles * N / 2; ++i)
      cute::warpgroup_fence_operand(sum[i / (N / 2)][i % (N / 2)]);
  }

  template <int N>
  __device__ __forceinline__ void accumulate(Sums& sum, int stages) {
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

  // The tensor cores serve the other warpgroup while this one adds a stage's sums to its own.
  template <int N>
  __device__ __forceinline__ void promote(Sums& sum, int stages) {
#pragma unroll 1
    for (; stages > 0; --stages, this->advance(at)) {
      float part[1][N / 2] = {};
      start<N>(part, false);
      settle<N>(part);
      release(at.stage);
#pragma unroll
      for (int j = 0; j < N / 2; ++j) sum[0][j] += part[0][j];
    }
  }

  // The same with block scales: the stage's for FP8 operands, and w's alone for decoded ones.
  template <int N>
  __device__ __forceinline__ void promote_scaled(Sums& sum, const Tile& tile, int stages) {
    static_assert(S::kRowTiles == 1 && !S::kAlternates);
    const float* w_scales[2];
    if constexpr (!S::kFp8) {
      const int n = tile.n + threadIdx.x % 256 / 32 * 16 + lane_id() / 4;
#pragma unroll
      for (int h = 0; h < 2; ++h)
        w_scales[h] = p.packed.block_scale(tile.group, min(n + 8 * h, p.n - 1), 0);
    }
#pragma unroll 1
    for (int i = 0; i < stages; ++i) {
      float w[2], part[1][N / 2] = {};
      if constexpr (!S::kFp8) w[0] = __ldg(w_scales[0] + i / 2), w[1] = __ldg(w_scales[1] + i / 2);
      start<N>(part, false);
      asm volatile("" ::: "memory");
      const float* x = memory.block_scales[S::kFp8 ? scale_slot : 0] + 4 * (lane_id() % 4);
      Words<4> next;
      if constexpr (S::kFp8) next = load<Words<4>>(x);
      settle<N>(part);
      release(at.stage);
      this->advance(at);
      scale_slot = (scale_slot + 1) % B::kScaleSlots;
#pragma unroll
      for (int row = 0; row < N; row += 16) {
        const Words<4> now = next;
        if (S::kFp8 && row + 16 < N) next = load<Words<4>>(x + row + 16);
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          sum[0][row / 2 + j] += part[0][row / 2 + j] *
                                 (S::kFp8 ? __uint_as_float(now[j / 4 * 2 + j % 2]) : w[j / 2 % 2]);
        }
      }
    }
  }

  __device__ __forceinline__ void run() {
    Epilogue<S> epilogue(*this, team);
    this->for_each_tile([&](const Tile& tile, uint32_t i) __attribute__((always_inline)) {
      const int stages = B::stages_of(tile);
      if (S::kAlternates && i % 2 != team) return this->skip(at, stages);
      Sums sum = {};
      epilogue.prepare(tile);
      if constexpr (S::kAlternates) memory.turn[team].wait((i / 2 + !team) % 2);
      if (stages == 0) {
        pass_turn();
      } else {
        with_width<S::kStep, S::kTokens, S::kStep>(
            tile.rows, [&]<int N>() __attribute__((always_inline)) {
              if constexpr (S::kPromotes) {
                S::kFp8 && !this->has_block_scales() ? promote<N>(sum, stages)
                                                     : promote_scaled<N>(sum, tile, stages);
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

}  // namespace gmg::sm90::grouped
