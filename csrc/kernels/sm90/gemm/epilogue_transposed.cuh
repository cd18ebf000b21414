// The epilogue of TransposedMainloop. A lane has four adjacent columns, and stores them as one.
#pragma once

#include "kernels/sm90/gemm/epilogue_silu_gradient.cuh"

namespace gmg::sm90::gemm {

template <class S>
class TransposedEpilogue : public SiluGradientEpilogue<S> {
  using E = SiluGradientEpilogue<S>;
  using E::p, E::number, E::thread, E::kRows, typename E::T, typename E::Accumulators;

 public:
  using E::E;

  __device__ __forceinline__ void write(const Tile& tile, Accumulators& sum) {
    this->renumber();
    const int column = tile.n + number / 32 * 32 + number % 32 / 4 * 4, own_row = number % 4 * 2;
    if (p.epilogue.low_rank.rank > 0)
      LowRankAdder<S>{*this, tile}.add(sum, [&](int r) { return column % 128 + r; });
    // Row i / 2 * 8 + i % 2 of the lane's.
    uint2 rows[S::kTokens / 4];
#pragma unroll
    for (int i = 0; i < S::kTokens / 4; ++i) {
      const int at = i / 2 * 4 + i % 2;
      const float four[] = {sum[0][at], sum[0][at + 2], sum[1][at], sum[1][at + 2]};
      rows[i] = bit_cast<uint2>(rounded<2>(four, kIsHalf<T>));
    }
    if (p.epilogue.silu_gradient.dz) {
      // Two of the warps have a subtile's 64 columns.
      return this->write_through(tile, [&](int index, uint32_t subtile) {
        const int own = __shfl_sync(~0u, thread() / 64, 0);
#pragma unroll
        for (int i = 0; i < S::kTokens / 4; ++i) {
          if (i / 8 * 2 + own == index)
            store_shared(subtile + swizzled(i % 8 / 2 * 8 + i % 2 + own_row, column % 64 * 2),
                         rows[i]);
        }
      });
    }
    T* out = static_cast<T*>(p.out.data) + (tile.out_row + own_row) * p.out_row_stride + column;
    const int real_rows = column < p.n ? tile.rows - own_row : 0;
#pragma unroll
    for (int i = 0; i < S::kTokens / 4; ++i) {
      const int row = i / 2 * 8 + i % 2;
      asm volatile(
          "{.reg .pred p; setp.lt.s32 p, %0, %1; @p st.global.v2.u32 [%2], {%3, %4};}" ::"r"(row),
          "r"(real_rows), "l"(out + row * p.out_row_stride), "r"(rows[i].x), "r"(rows[i].y));
    }
  }
};

}  // namespace gmg::sm90::gemm
