// The epilogue of Fp8BlockMainloop, for a plain 16-bit result. It has two steps, so that the main
// loop can take each while one of the next tile's products is under way.
#pragma once

#include "kernels/sm90/gemm/block.cuh"

namespace gmg::sm90::gemm {

template <class S>
struct DeferredEpilogue : Block<S> {
  using B = Block<S>;
  using B::memory, B::p;
  static constexpr int kSubtiles = kFp8Block / 64, kWarpSubtileBytes = 16 * 128;

  const int warp;

  // Each warp stages its own 16 rows, in subtiles of 64 columns.
  __device__ uint32_t subtile(int i) const {
    return cute::cast_smem_ptr_to_uint(memory.subtiles) +
           (kSubtiles * warp + i) * kWarpSubtileBytes;
  }

  __device__ __forceinline__ void stage_rounded(const float* sum, bool to_half) const {
    const uint32_t lane = thread_number() % 32;
#pragma unroll
    for (int i = 0; i < 4 * kSubtiles; ++i) {
      uint32_t pairs[4];
      round_pairs(sum + 8 * i, pairs, to_half);
      cute::SM90_U32x4_STSM_N::copy(
          pairs[0], pairs[1], pairs[2], pairs[3],
          *static_cast<cute::uint128_t*>(__cvta_shared_to_generic(
              subtile(i / 4) + swizzled(lane % 16, i % 4 * 32 + lane / 16 * 16))));
    }
  }

  // Moves the sums to the subtiles, and leaves zeros.
  __device__ __forceinline__ void stage(const Tile& tile, float (&sum)[kFp8Block / 2]) const {
    if (16 * warp < tile.rows) {
      cute::tma_store_wait<0>();
      __syncwarp();
      p.out.dtype == DType::kFloat16 ? stage_rounded(sum, true) : stage_rounded(sum, false);
    }
#pragma unroll
    for (float& value : sum) value = 0.f;
    pin(sum);
  }

  __device__ __forceinline__ void send(const Tile& tile) const {
    const int row = 16 * warp;
    if (row >= tile.rows) return;
    fence_proxy_async();
    __syncwarp();
    if (!B::template owns<16>(tile, row)) {
#pragma unroll 1
      for (int i = 0; i < kSubtiles; ++i)
        this->template store_own_rows<16, 32>(tile, subtile(i), row, tile.n + 64 * i,
                                              thread_number() % 32);
    } else if (cute::elect_one_sync()) {
#pragma unroll
      for (int i = 0; i < kSubtiles; ++i)
        this->store_subtile(tile, subtile(i), row, tile.n + 64 * i);
      cute::tma_store_arrive();
    }
  }

  // Both steps at once, for a result of any type and alignment.
  __device__ __forceinline__ void write(const Tile& tile, float (&sum)[kFp8Block / 2]) const {
    if (this->s.stores_boxes) return stage(tile, sum), send(tile);
    const int row = 16 * warp + thread_number() % 32 / 4, n = tile.n + thread_number() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kFp8Block / 2; i += 2) {
      const int own_row = row + i / 2 % 2 * 8, own_n = n + i / 4 * 8;
      const int64_t index = (tile.out_row + own_row) * p.out_row_stride + own_n;
      if (own_row < tile.rows && own_n < p.n) {
        if (this->s.stores_fours) {
          store(static_cast<float*>(p.out.data) + index, float2{sum[i], sum[i + 1]});
        } else {
          write_float(p.out, index, sum[i]);
          if (own_n + 1 < p.n) write_float(p.out, index + 1, sum[i + 1]);
        }
      }
      sum[i] = sum[i + 1] = 0.f;
    }
    pin(sum);
  }
};

}  // namespace gmg::sm90::gemm
