// The two warpgroups that multiply 16-bit x by quantised weights, which they decode in registers.
//
// Each has two boxes of 64 weight rows. It decodes one run of 32 values while the tensor cores work
// on the run before, and the other warpgroup keeps them busy between its stages.
#pragma once

#include "sm90/fused/epilogue.cuh"

namespace gmg::sm90::fused {

template <class S>
struct Decoder : Block<S> {
  using B = Block<S>;
  using B::memory, B::p, B::s, typename B::Position;
  using T = typename S::Element;
  using Sums = float[2][S::kTokens / 2];
  static constexpr int kBox = 64 * S::kLineBytes, kBoxOfScales = 64 * kFragmentScaleBytes;

  const int team;
  Position at{};

  // Starts the products of one box's `run`-th 32 values. `top` has row g and `bottom` row g + 8.
  template <int N, int Registers>
  __device__ __forceinline__ void multiply(float (&sum)[Registers], const e2m1::Pairs& top,
                                           const e2m1::Pairs& bottom, uint32_t x, int run, int step, bool adds = true) const {
    grouped::start_from_registers<T, N>(
        sum, {top.pair[2 * step], bottom.pair[2 * step], top.pair[2 * step + 1], bottom.pair[2 * step + 1]},
        x + run / 2 * (s.tokens * 128 / 16) + run % 2 * 4 + 2 * step, adds);
  }

  template <int N>
  __device__ __forceinline__ void accumulate_fp4(Sums& sum, int stages) {
    using Scales = Fp4Scales<T, S::kFormat>;
    const uint32_t row = 128 * team + threadIdx.x % 128 / 32 * 16, g = lane_id() / 4;
    const uint32_t weights = kept(chunk_offset<64>(row + lane_id() % 16 + lane_id() / 16 * 64, 0)),
                   own_scales = kept(S::kScalesAt + (row + g) * kFragmentScaleBytes),
                   selector = kept(Scales::selector(g * (p.k / values_per_scale(S::kFormat)) % 4));
    // TMA brings a row's 16 bytes again with each stage that needs some of them.
    const uint32_t step = s.loads_scales ? kStageScales<S::kFormat> : 0;
    uint32_t within = 0;
#pragma unroll 1
    do {
      const uint32_t stage = this->address(at), x = this->operand_address(at) + S::kWBytes / 16;
      this->wait_for(at);
      Words<4> codes = load_matrices(stage + weights);
      Scales scales[4];
      const auto read_scales = [&](int half) {
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          scales[r].read(stage + within + own_scales + r / 2 * kBoxOfScales + r % 2 * 8 * kFragmentScaleBytes, half, selector, s.loads_scales);
        }
      };
      read_scales(0);
#pragma unroll
      for (int run = 0; run < 4; ++run) {
        if (run >= 2) cute::warpgroup_wait<1>();
        e2m1::Pairs a[4];
#pragma unroll
        for (int r = 0; r < 4; ++r) a[r] = scales[r].decode(codes[r], run), pin(a[r].pair);
        if (run < 3) codes = load_matrices(stage + (weights ^ 16 * (run + 1)));
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < 4; ++i) multiply<N>(sum[i % 2], a[i % 2 * 2], a[i % 2 * 2 + 1], x, run, i / 2);
        cute::warpgroup_commit_batch();
        if (run == 1) read_scales(1);
      }
      within = (within + step) % 16;
      cute::warpgroup_wait<0>();
      this->release(at.stage);
      this->advance(at);
    } while (--stages > 0);
#pragma unroll
    for (int i = 0; i < N; ++i) cute::warpgroup_fence_operand(sum[i % 2][i / 2]);
  }

  // A stage is one block of scales, which apply to its FP32 sums.
  template <int N>
  __device__ __forceinline__ void accumulate_fp8(Sums& sum, int stages) {
    const uint32_t row = 128 * team + threadIdx.x % 128 / 32 * 16 + lane_id() / 4;
    const uint32_t weights = kept(swizzled(row, lane_id() % 4 * 8)),
                   own_scales = kept(S::kScalesAt + row * kFragmentScaleBytes);
    // Where ptxas can see that a product overwrites its registers, it moves them about and spills.
    const bool never = s.stages == 0;
    float product[N / 2] = {};
#pragma unroll 1
    do {
      const uint32_t stage = this->address(at), x = this->operand_address(at) + S::kWBytes / 16;
      this->wait_for(at);
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        uint2 bytes[4][2];
        float scales[2] = {1.f, 1.f};
#pragma unroll
        for (int i = 0; i < 8; ++i)
          bytes[i / 2][i % 2] = load_shared<uint2>(stage + (weights ^ i / 2 * 32) + t * kBox + i % 2 * 8 * 128);
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          if (p.packed.scale)
            scales[h] = load_shared<float>(stage + own_scales + t * kBoxOfScales + h * 8 * kFragmentScaleBytes);
        }
#pragma unroll
        for (int run = 0; run < 4; ++run) {
          e2m1::Pairs a[] = {decode_fp8<T>(bytes[run][0]), decode_fp8<T>(bytes[run][1])};
          pin(a[0].pair), pin(a[1].pair);
          cute::warpgroup_arrive();
#pragma unroll
          for (int step = 0; step < 2; ++step) multiply<N>(product, a[0], a[1], x, run, step, run + step > 0 || never);
          cute::warpgroup_commit_batch();
        }
        cute::warpgroup_wait<0>();
        pin(product);
#pragma unroll
        for (int i = 0; i < N / 2; ++i) {
          sum[t][i] += product[i] * scales[i / 2 % 2];
          cute::warpgroup_fence_operand(sum[t][i]);
        }
      }
      this->release(at.stage);
      this->advance(at);
    } while (--stages > 0);
  }

  __device__ __forceinline__ void run() {
    Epilogue<S> epilogue(*this, team);
    this->for_each_tile([&](const Tile& tile, uint32_t) __attribute__((always_inline)) {
      Sums sum = {};
      pin_all(sum);
      epilogue.prepare(tile);
      grouped::with_width<S::kStep, S::kTokens, S::kStep>(tile.rows, [&]<int N>() __attribute__((always_inline)) {
        if constexpr (S::kFormat == WeightFormat::kFp8) {
          accumulate_fp8<N>(sum, B::stages_of(tile));
        } else {
          accumulate_fp4<N>(sum, B::stages_of(tile));
        }
      });
      epilogue.write(tile, sum);
    });
  }
};

}  // namespace gmg::sm90::fused
