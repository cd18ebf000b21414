// The multiplying warpgroups for FP8 with block scales and many rows a group.
//
// Here x is wgmma's A. As B, a thread would need a scale for every fourth row in each stage, and
// fetching those takes a third of shared memory's bandwidth. The price is tiles in steps of 64
// rows. Each of three warpgroups takes 64, so that two keep the tensor cores busy while one scales.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "sm90/grouped/block.cuh"
#include "sm90/grouped/product.cuh"

namespace gmg::sm90::grouped {

template <class S>
struct RowMultiplier : Block<S> {
  using B = Block<S>;
  using B::memory, B::p, B::s, typename B::Position;
  static constexpr int kColumns = kFp8Block, kPieces = kColumns / 64;
  using Sums = float[kColumns / 2];
  static constexpr int kWarpPieceBytes = 16 * 128;

  const int team;
  Position at{};
  uint32_t batches = 0;

  __device__ __forceinline__ void multiply(Sums& sum, int all_stages) {
    float product[1][kColumns / 2] = {};
    const uint32_t own = kept(threadIdx.x / 4 * 2);
    // Where ptxas can see that a product overwrites its registers, it moves them about and spills.
    const bool never = s.stages == 0;
    this->for_each_batch(all_stages, batches, [&](const float* scales, int stages) {
#pragma unroll 1
      for (; stages > 0; --stages, scales += B::kScalePitch) {
        const uint32_t used = at.stage, stage = this->operand_address(at);
        memory.full[used].wait(at.phase);
        start_product<typename S::Element, kColumns, true, true>(
            product, stage + (S::kWBytes + team * kBoxBytes) / 16, stage, never);
        const auto two = load<float2>(scales + own);
        this->advance(at);
        cute::warpgroup_wait<0>();
        this->release(used);
#pragma unroll
        for (int i = 0; i < kColumns / 2; ++i) {
          cute::warpgroup_fence_operand(product[0][i]);
          sum[i] += product[0][i] * (i / 2 % 2 ? two.y : two.x);
          cute::warpgroup_fence_operand(sum[i]);
        }
      }
    });
  }

  // For a warpgroup that has none of the tile's rows.
  __device__ __forceinline__ void pass(int all_stages) {
    this->for_each_batch(all_stages, batches, [&](const float*, int stages) {
#pragma unroll 1
      for (; stages > 0; --stages, this->advance(at))
        memory.full[at.stage].wait(at.phase), this->release(at.stage);
    });
  }

  // Each warp stages its own 16 rows, in pieces of 64 columns, and does not wait for the stores.
  __device__ __forceinline__ void write(const Tile& tile, const Sums& sum, int warp) const {
    const uint32_t pieces =
        cute::cast_smem_ptr_to_uint(memory.pieces) + kPieces * warp * kWarpPieceBytes;
    if (lane_id() == 0) cute::tma_store_wait<0>();
    __syncwarp();
    uint32_t pairs[kColumns / 4];
    round_pairs(sum, pairs, p.out.dtype == DType::kFloat16);
#pragma unroll
    for (int i = 0; i < 4 * kPieces; ++i) {
      cute::SM90_U32x4_STSM_N::copy(
          pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3],
          *static_cast<cute::uint128_t*>(__cvta_shared_to_generic(
              pieces + i / 4 * kWarpPieceBytes +
              swizzled(lane_id() % 16, i % 4 * 32 + lane_id() / 16 * 16))));
    }
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPieces; ++i)
      this->template store_rows<16, 32>(tile, pieces + i * kWarpPieceBytes, 16 * warp,
                                        tile.n + 64 * i, lane_id());
  }

  __device__ __forceinline__ void run() {
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    this->for_each_tile([&](const Tile& tile, uint32_t) {
      if (64 * team >= tile.rows) return pass(B::stages_of(tile));
      Sums sum = {};
      multiply(sum, B::stages_of(tile));
      if (16 * warp < tile.rows) write(tile, sum, warp);
    });
    if (lane_id() == 0) cute::tma_store_wait<0>();
  }
};

}  // namespace gmg::sm90::grouped
