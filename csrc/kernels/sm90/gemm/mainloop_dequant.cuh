// The main loop for 16-bit x by quantised weights, which two consumer warpgroups dequantise in
// registers.
//
// Each has two boxes of 64 weight rows. It dequantises one chunk of 32 values while the tensor
// cores work on the chunk before, and the other warpgroup keeps them busy between its stages.
#pragma once

#include "kernels/shared/formats/fp8.cuh"
#include "kernels/sm90/gemm/gather.cuh"
#include "kernels/sm90/gemm/tile_loop.cuh"

namespace gmg::sm90::gemm {

template <class S>
struct DequantMainloop : Block<S> {
  using B = Block<S>;
  using B::memory, B::p, B::s;
  using T = typename S::Element;
  using Format = typename S::Format;
  using Accumulators = float[2][S::kTokens / 2];
  static constexpr int kChunks = S::kStageK / 32, kBox = 64 * S::kLineBytes,
                       kBoxOfScales = 64 * S::kScalePitch;

  const int warpgroup;
  PipelineState at{};

  // Starts a stage's products, or the first `half`. `dequantize(r, chunk)` gives 32 values of the
  // lane's row r, and `load(chunk)` fetches a later chunk's codes. `started(chunk)` follows each
  // chunk's products.
  template <int N, class Dequantize, class Load, class Started>
  __device__ __forceinline__ void multiply_stage(Accumulators& sum, bool half,
                                                 Dequantize dequantize, Load load,
                                                 Started started) const {
    const uint32_t x = this->operand_address(at) + S::kWBytes / 16;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk == kChunks / 2 && half) break;
      if (chunk >= 2) cute::warpgroup_wait<1>();
      e2m1::Pairs a[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) a[r] = dequantize(r, chunk), pin(a[r].pair);
      if (chunk + 1 < kChunks) load(chunk + 1);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 4; ++i)
        multiply_pairs<T, N>(sum[i % 2], a[i % 2 * 2], a[i % 2 * 2 + 1],
                             x + chunk / 2 * (s.tokens * 128 / 16), chunk % 2 * 2 + i / 2);
      cute::warpgroup_commit_batch();
      started(chunk);
    }
  }

  // A lane's row r is g + 8 * (r % 2) of the warp's 16, in the warpgroup's box r / 2.
  template <int N>
  __device__ __forceinline__ void accumulate_four_bit(Accumulators& sum, const Tile& tile) {
    const uint32_t row = 128 * warpgroup + threadIdx.x % 128 / 32 * 16;
    // A load of matrices takes a chunk of both boxes.
    const uint32_t weights = kept(chunk_offset<S::kLineBytes>(
        line_of(row + lane_id() % 16 + lane_id() / 16 * 64, this->has_odd_rows()), 0));
    const RowScales<S> first(*this, row + lane_id() / 4);
    const uint32_t selector = kept(first.staged(0, 0).selector);
    int k = tile.k_begin;
    uint32_t stage, own;
    Words<4> codes;
    GroupScales<T, Format, 4> scales;
    const auto read_scales = [&](int pair) {
      scales.read(
          p.w.scale_groups,
          [&](int r) -> StagedScales {
            return {own + r / 2 * kBoxOfScales + r % 2 * 8 * S::kScalePitch,
                    Format::kFloatScales ? 0 : selector};
          },
          pair, s.loads_scales);
    };
    const auto start_stage = [&] {
      stage = this->address(at), own = first.staged(stage, k).address;
      this->wait_for(at);
      codes = load_matrices(stage + weights), read_scales(0);
    };
    // Float scales take longer to prepare, so that is done while the stage before ends.
    constexpr bool kStartsEarly = Format::kFloatScales;
    if (kStartsEarly) start_stage();
#pragma unroll 1
    do {
      const uint32_t used = at.stage;
      if (!kStartsEarly) start_stage();
      multiply_stage<N>(
          sum, k + S::kStageK / 2 >= tile.k_end,
          [&](int r, int chunk) { return scales.dequantize(r, MultipliedWord{codes[r]}, chunk); },
          [&](int chunk) { codes = load_matrices(stage + (weights ^ 16 * chunk)); },
          [&](int chunk) {
            if (chunk % 2 == 1 && chunk + 1 < kChunks) read_scales(chunk / 2 + 1);
          });
      k += S::kStageK, this->advance(at);
      if (kStartsEarly && k < tile.k_end) start_stage();
      cute::warpgroup_wait<0>();
      this->release(used);
    } while (k < tile.k_end);
#pragma unroll
    for (int i = 0; i < N; ++i) cute::warpgroup_fence_operand(sum[i % 2][i / 2]);
  }

  template <int N>
  __device__ __forceinline__ static void scale_rows(Accumulators& sum, const float (&factors)[4]) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float& value = sum[i % 2][i / 2];
      value *= factors[i % 2 * 2 + i / 4 % 2], cute::warpgroup_fence_operand(value);
    }
  }

  // A stage is one block of scales.
  template <int N>
  __device__ __forceinline__ void accumulate_fp8(Accumulators& sum, int stages) {
    const uint32_t row = 128 * warpgroup + threadIdx.x % 128 / 32 * 16 + lane_id() / 4;
    const uint32_t weights = kept(swizzled(row, lane_id() % 4 * 8)),
                   own_scales = kept(S::kScalesAt + row * S::kScalePitch);
    RunningScale scales[4];
    float factors[4];
    uint2 bytes[4];
    uint32_t stage;
    const auto load_chunk = [&](int chunk) {
#pragma unroll
      for (int r = 0; r < 4; ++r)
        bytes[r] =
            load_shared<uint2>(stage + (weights ^ chunk * 32) + r / 2 * kBox + r % 2 * 8 * 128);
    };
    const auto start_stage = [&] {
      stage = this->address(at);
      this->wait_for(at), load_chunk(0);
      if (!p.w.scale) return;
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        factors[r] = scales[r].move_to(load_shared<float>(
            stage + own_scales + r / 2 * kBoxOfScales + r % 2 * 8 * S::kScalePitch));
      }
    };
    start_stage();
#pragma unroll 1
    do {
      const uint32_t used = at.stage;
      multiply_stage<N>(
          sum, false, [&](int r, int) { return Format::template dequantize<T>(bytes[r]); },
          load_chunk, [](int) {});
      this->advance(at);
      // Wide tiles prepare the next stage while this one ends. Memory binds narrow ones, which must
      // not hold a stage while they wait for the next.
      constexpr bool kStartsEarly = S::kTokens > 64;
      cute::warpgroup_wait<kStartsEarly>();
      if (!kStartsEarly) this->release(used);
      if (stages > 1) {
        start_stage();
      } else {
#pragma unroll
        for (int r = 0; r < 4; ++r) factors[r] = scales[r].unit;
      }
      if (kStartsEarly) cute::warpgroup_wait<0>(), this->release(used);
#pragma unroll
      for (int i = 0; i < N; ++i) cute::warpgroup_fence_operand(sum[i % 2][i / 2]);
      if (p.w.scale) scale_rows<N>(sum, factors);
    } while (--stages > 0);
  }

  __device__ __forceinline__ void run() {
    consume_tiles(*this, warpgroup, at,
                  [&]<int N>(Accumulators& sum, const Tile& tile) __attribute__((always_inline)) {
                    if constexpr (Format::kBlockScales) {
                      accumulate_fp8<N>(sum, B::stages_of(tile));
                    } else {
                      accumulate_four_bit<N>(sum, tile);
                    }
                  });
  }
};

}  // namespace gmg::sm90::gemm
