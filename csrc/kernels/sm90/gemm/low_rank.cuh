// Adds an adapter's term to a warpgroup's finished sums; see LowRank.
//
// It comes after the weights' scales, so it serves every format. A warp's share of wgmma's sums
// lies as mma.sync's do. Loads take microseconds beside the pipeline's, so the first 16 of the rank
// are copied during the main loop, into the subtiles that the epilogue uses afterwards.
#pragma once

#include "kernels/shared/device/mma.cuh"
#include "kernels/sm90/gemm/gather.cuh"

namespace gmg::sm90::gemm {

template <class S>
struct LowRankAdder : Block<S> {
  using Block<S>::memory, Block<S>::p;

  const Tile& tile;
  const int warpgroup = thread_number() / 128, thread = thread_number() % 128;
  const LowRank& term = p.epilogue.low_rank;
  // The first subtile has the warpgroup's 128 columns of w, in their own order.
  const uint32_t w = cute::cast_smem_ptr_to_uint(memory.subtiles[warpgroup]);

  // The second has 128 rows of x. The others take the place of scales that 16-bit rows do not have.
  __device__ __forceinline__ uint32_t x_rows(int from) const {
    static_assert(32 * (S::kTokens - 128) <=
                  int(S::kScaled ? sizeof memory.scales[0].x : sizeof memory.scales[0]));
    return from < 128 ? w + kSubtileBytes + 32 * from
                      : cute::cast_smem_ptr_to_uint(memory.scales + warpgroup) + 32 * (from - 128);
  }

  __device__ void sync() const { sync_threads<128>(1 + warpgroup); }

  // Starts the copies of 16 of the rank. Those past it become zeros.
  __device__ __forceinline__ void stage(int first) const {
    const auto* of_group =
        static_cast<const uint16_t*>(term.w) + int64_t{tile.group} * p.n * term.rank;
    const bool by_rank = term.rank_stride == 1;
    const int own_j = first + thread % 2 * 8;
    sync();
#pragma unroll 1
    for (int i = thread; i < 256; i += 128) {
      const int own = by_rank ? i / 2 : i % 16 * 8, j = by_rank ? own_j : first + i / 16,
                column = first_row(*this, tile, 2 * warpgroup + own / 64) + own % 64;
      copy16(w + 16 * i, of_group + int64_t{column} * term.n_stride + int64_t{j} * term.rank_stride,
             column < p.n && j < term.rank);
    }
#pragma unroll 1
    for (int from = 0; from < tile.rows; from += 64) {
      const int row = from + thread / 2;
      copy16_if(row < tile.rows, x_rows(from) + 16 * thread,
                indexed(static_cast<const uint16_t*>(term.x) + own_j, tile.out_row + row,
                        2 * term.x_stride),
                own_j < term.rank);
    }
  }

  // After stage(0). Of the warpgroup's columns, `column(r)` is the lane's row g + 8 * (r % 2) in
  // box r / 2. Of each 16 of the rank, lane c takes the c-th four.
  template <class Column>
  __device__ __forceinline__ void add(float (&sum)[2][S::kTokens / 2], Column column) const {
#pragma unroll 1
    for (int first = 0; first < term.rank; first += 16) {
      if (first > 0) stage(first);
      wait_for_all_copies(), sync();
      const uint32_t across = term.rank_stride == 1 ? 32 : 2,
                     down = term.rank_stride == 1 ? 2 : 256;
      uint32_t a[4][2];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t from = w + column(i / 2) * across + (thread % 4 * 4 + i % 2 * 2) * down;
        a[i / 2][i % 2] =
            __byte_perm(load_shared<uint16_t>(from), load_shared<uint16_t>(from + down), 0x5410);
      }
#pragma unroll
      for (int row = 0; row < S::kTokens; row += 8) {
        if (row % 32 == 0 && row >= tile.rows) break;
        const auto b = load_shared<uint2>(x_rows(row) + thread % 32 * 8);
#pragma unroll
        for (int t = 0; t < 2; ++t) {
          float* own = sum[t] + row / 2;
          float four[] = {own[0], own[1], own[2], own[3]};
          mma<typename S::Element>(four, a[2 * t][0], a[2 * t + 1][0], a[2 * t][1], a[2 * t + 1][1],
                                   b.x, b.y);
#pragma unroll
          for (int n = 0; n < 4; ++n) own[n] = four[n];
        }
      }
    }
    pin_all(sum);
    sync();
  }
};

}  // namespace gmg::sm90::gemm
