// The multiplying warpgroups for FP8 with block scales and many rows a group.
//
// Here x is wgmma's A. As B, a thread would need a scale for every fourth row in each stage, and
// fetching those takes a third of shared memory's bandwidth. The price is tiles in steps of 64
// rows. Each warpgroup takes all rows of the tile, and one block of 128 columns.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "sm90/grouped/block.cuh"
#include "sm90/grouped/product.cuh"

namespace gmg::sm90::grouped {

template <class S>
struct RowMultiplier : Block<S> {
  using B = Block<S>;
  using B::memory, B::p, B::s, B::params, typename B::Position;
  static constexpr int kRowTiles = S::kTokens / 64, kSums = kFp8Block / 2;
  using Sums = float[kRowTiles][kSums];

  const int team;
  Position at{};

  template <int Rows>
  __device__ __forceinline__ void multiply(Sums& sum, int stages) {
    // Where ptxas can see that a product overwrites `part`, it moves that between products and
    // spills.
    float part[1][kSums] = {};
    const bool never = s.stages == 0;
#pragma unroll 1
    for (; stages > 0; --stages, this->advance(at)) {
      const uint32_t stage = this->address(at) / 16 & 0x3FFF;
      memory.full[at.stage].wait(at.phase);
      asm volatile("" ::: "memory");
      const float* scales = memory.block_scales[at.stage];
      const float4 x = load<float4>(scales + threadIdx.x % 128 / 4 * 4);
      const float w = scales[S::kTokens + team];
#pragma unroll
      for (int t = 0; t < Rows / 64; ++t) {
        if (s.lab & 4) sync_threads<256>(4 + team);
        start_product<typename S::Element, kFp8Block, true, true>(
            part, stage + (S::kWBytes + t * kBoxBytes) / 16, stage + team * S::kWBytes / 32, never);
        if (s.lab & 4) arrive_threads<256>(5 - team);
        float factors[] = {(t ? x.z : x.x) * w, (t ? x.w : x.y) * w};
        pin(factors);  // the scales have been read before the stage is released
        cute::warpgroup_wait<0>();
        pin(part[0]);
        if (64 * t + 64 == Rows) this->release(at.stage);
#pragma unroll
        for (int i = 0; i < kSums; ++i) sum[t][i] += part[0][i] * factors[i / 2 % 2];
        pin(sum[t]);
      }
    }
  }

  // Each warp stores its own pieces of 16 rows by 64 columns, through two places in turn.
  __device__ __forceinline__ void store_piece(const Tile& tile, const float* values, int row, int n,
                                              uint32_t piece) const {
    uint32_t pairs[16];
    round_pairs(values, pairs, p.out.dtype == DType::kFloat16);
    if (lane_id() == 0) cute::tma_store_wait<1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      cute::SM90_U32x4_STSM_N::copy(
          pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3],
          *static_cast<cute::uint128_t*>(__cvta_shared_to_generic(
              piece + swizzled(lane_id() % 16, 32 * i + lane_id() / 16 * 16))));
    }
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
    this->template store_rows<16, 32>(tile, piece, row, n, lane_id());
  }

  __device__ __forceinline__ void run() {
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (team == 1) arrive_threads<256>(4);
    this->for_each_tile([&](const Tile& tile, uint32_t) {
      Sums sum = {};
      with_width<64, S::kTokens, 64>(tile.rows,
                                     [&]<int Rows>() { multiply<Rows>(sum, B::stages_of(tile)); });
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) {
        const int row = i / 2 * 64 + warp % 4 * 16;
        if (row >= tile.rows) continue;
        store_piece(tile, sum[i / 2] + i % 2 * 32, row, tile.n + team * kFp8Block + i % 2 * 64,
                    cute::cast_smem_ptr_to_uint(memory.pieces) + (2 * warp + i % 2) * 16 * 128);
      }
    });
    if (lane_id() == 0) cute::tma_store_wait<0>();
  }
};

}  // namespace gmg::sm90::grouped
