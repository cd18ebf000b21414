// The main loop for gathered FP8 by FP8. Here x is wgmma's A, and each of two consumer warpgroups
// has 64 rows of it and all 256 columns.
#pragma once

#include "kernels/sm90/gemm/block.cuh"

namespace gmg::sm90::gemm {

template <class S>
struct Fp8GatherMainloop : Block<S> {
  using B = Block<S>;
  using B::memory, B::p, B::s;

  using Half = float[kFp8Block / 2];

  const int warpgroup;
  PipelineState at{};
  // The tensor cores serve the other warpgroup while this one scales. That takes nearly as long as
  // a product, so whatever else a stage needs is done while its own are under way.
  __device__ __forceinline__ void multiply(Half (&sum)[2], int stages) {
    Half product[1] = {};
    const uint32_t own = kept(S::kScalesAt + 4 * (threadIdx.x / 32 * 16 + lane_id() / 4));
    // Where ptxas can see that a product overwrites its registers, it moves them about and spills.
    const bool never = s.stages == 0, scaled = p.w.scale;
    const auto start = [&](int half) {
      const uint32_t w = this->operand_address(at);
      start_product<typename S::Element, kFp8Block, true, true>(
          product, w + (S::kWBytes + warpgroup * kBoxBytes) / 16, w + half * (2 * kBoxBytes / 16),
          never);
    };
    this->wait_for(at);
#pragma unroll 1
    do {
      const uint32_t used = at.stage, stage = this->address(at);
      start(0);
      const float2 of_w =
          scaled ? load_shared<float2>(stage + S::kScalesAt + 4 * S::kTokens) : float2{1.f, 1.f};
      const float top = load_shared<float>(stage + own),
                  bottom = load_shared<float>(stage + own + 32);
      float scales[] = {top * of_w.x, bottom * of_w.x, top * of_w.y, bottom * of_w.y};
      pin(scales);
      cute::warpgroup_wait<0>();
      add_scaled(sum[0], product[0], scales[0], scales[1]);
      start(1);
      this->advance(at);
      if (stages != 1) this->wait_for(at);
      cute::warpgroup_wait<0>();
      this->release(used);
      add_scaled(sum[1], product[0], scales[2], scales[3]);
    } while (--stages > 0);
  }

  __device__ __forceinline__ void run() {
    this->for_each_tile([&](const Tile& tile, uint32_t) __attribute__((always_inline)) {
      if (64 * warpgroup + tile.head >= tile.rows) return this->pass_over(at, B::stages_of(tile));
      Half sum[2] = {};
      multiply(sum, B::stages_of(tile));
      typename S::template Epilogue<S>{*this}.write(tile, sum);
    });
  }
};

}  // namespace gmg::sm90::gemm
