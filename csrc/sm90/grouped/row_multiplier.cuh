// The multiplying warpgroups for FP8 with block scales and many rows a group.
//
// Here x is wgmma's A. As B, a thread would need a scale for every fourth row in each stage, and
// fetching those takes a third of shared memory's bandwidth. The price is tiles in steps of 64
// rows. The warpgroups take those in turn, and each takes half of the columns of an odd one out.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "sm90/grouped/block.cuh"
#include "sm90/grouped/product.cuh"

namespace gmg::sm90::grouped {

template <class S>
struct RowMultiplier : Block<S> {
  using B = Block<S>;
  using B::memory, B::p, B::s, B::params, typename B::Position;
  using Sums = float[2][kFp8Block / 2];
  using Product = float[1][kFp8Block / 2];

  const int team;
  Position at{};
  uint32_t stage = this->operand_address(at), batches = 0;
  bool ready = false;  // that stage is known to be full

  // This warpgroup's i-th 64 rows in a tile of `parts` times that.
  __device__ int part_of(int i, int parts) const { return min(2 * i + team, parts - 1); }

  // The tensor cores wait for whatever lies between one product's end and the next one's start. So
  // the next stage is looked for during the product.
  template <int Parts, int I>
  __device__ __forceinline__ void add_product(Sums& sum, Product& product, const float* scales) {
    constexpr int kColumns = 2 * I + 1 < Parts ? kFp8Block : kFp8Block / 2;
    constexpr bool kLast = 2 * I + 2 >= Parts;
    const int part = part_of(I, Parts), used = at.stage;
    // Where ptxas can see that a product overwrites its registers, it moves them about and spills.
    const bool never = s.stages == 0;
    start_product<typename S::Element, kColumns, true, true>(
        product, stage + (S::kWBytes + part * kBoxBytes) / 16,
        stage + (kColumns < kFp8Block) * team * (kBoxBytes / 16), never);
    const auto two = load<float2>(scales + 64 * part);
    if constexpr (kLast) {
      this->advance(at);
      stage = __shfl_sync(~0u, this->operand_address(at), 0);
      ready = __all_sync(~0u, memory.full[at.stage].test_wait(at.phase));
    }
    cute::warpgroup_wait<0>();
    if constexpr (kLast) this->release(used);
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      cute::warpgroup_fence_operand(product[0][i]);
      sum[I][i] += product[0][i] * (i / 2 % 2 ? two.y : two.x);
      cute::warpgroup_fence_operand(sum[I][i]);
    }
  }

  template <int Parts>
  __device__ __forceinline__ void multiply(Sums& sum, int all_stages) {
    Product product = {};
    const uint32_t own = kept(threadIdx.x % 128 / 4 * 2);
    this->for_each_batch(all_stages, batches, [&](const float* scales, int stages) {
#pragma unroll 1
      for (scales += own; stages > 0; --stages, scales += B::kScalePitch) {
        if (!ready) memory.full[at.stage].wait(at.phase);
        add_product<Parts, 0>(sum, product, scales);
        if constexpr (Parts > 2) add_product<Parts, 1>(sum, product, scales);
      }
    });
  }

  // Each warp stores its own pieces of 16 rows by 64 columns.
  __device__ __forceinline__ void store_piece(const Tile& tile, const float* values, int row, int n,
                                              uint32_t piece) const {
    uint32_t pairs[16];
    round_pairs(values, pairs, p.out.dtype == DType::kFloat16);
    if (lane_id() == 0) cute::tma_store_wait<0>();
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
    this->for_each_tile([&](const Tile& tile, uint32_t) {
      Sums sum = {};
      with_width<64, S::kTokens, 64>(
          tile.rows, [&]<int Rows>() { multiply<Rows / 64>(sum, B::stages_of(tile)); });
      const int parts = ceil_div(tile.rows, 64);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = part_of(i / 2, parts) * 64 + warp % 4 * 16;
        if (i >= parts || row >= tile.rows) continue;
        store_piece(tile, sum[i / 2] + i % 2 * 32, row,
                    tile.n + 64 * ((i | 1) < parts ? i % 2 : team),
                    cute::cast_smem_ptr_to_uint(memory.pieces) + warp * 16 * 128);
      }
    });
    if (lane_id() == 0) cute::tma_store_wait<0>();
  }
};

}  // namespace gmg::sm90::grouped
