// One warp finds its block's next tile.
//
// A group's tiles are numbered band by band, with the rows changing fastest within a band. The
// blocks take those numbers in turn, so at any time they share a few tiles of w and one band of x.
#pragma once

#include "kernels/portable/gemm/block.cuh"

namespace gmg::portable {

// It lives in shared memory, since the registers are for sums.
template <int Width>
struct Scheduler {
  static constexpr uint32_t kBand = 16;

  int first, last_end;  // the first of the current 32 groups, and the end of the one before
  uint32_t number;      // the next tile's, among theirs

  __device__ __forceinline__ static GemmTile tile_of(const Params& params, const GemmGroup& group,
                                                     uint32_t number) {
    const uint32_t real = ceil_div(group.rows, Width) * params.n_blocks;
    const bool zeros = number >= real;
    if (zeros) number -= real;
    const uint32_t rows = zeros ? group.zero_rows : group.rows,
                   first = number / (kBand * params.n_blocks) * kBand,
                   band = min(ceil_div(rows, Width) - first, +kBand);
    number -= first * params.n_blocks;
    // Turning the order with each n spreads the narrow tiles over all blocks.
    const uint32_t n_block = number / band, start = (first + (number + n_block) % band) * Width;
    const int row = group.row + (zeros ? group.rows : 0) + start;
    return {zeros ? -1 : group.index,
            int(n_block) * kWeightRows,
            row,
            params.gemm.split == Split::kRows ? row : group.index * params.gemm.rows + row,
            start == 0 ? group.head : 0,
            int(min(rows - start, uint32_t{Width})),
            zeros ? 0 : group.k_begin,
            zeros ? 0 : group.k_end};
  }

  __device__ __forceinline__ void take(const Params& params, GemmTile& tile) {
    const GroupScanner groups{params.gemm};
    Scheduler at = *this;
    __syncwarp();
#pragma unroll 1
    for (; at.first < groups.count(); at.first += 32) {
      const int index = at.first + lane_id(), before = at.last_end;
      const GemmGroup group = groups.group_at(index, groups.size_of(index), at.last_end);
      const uint32_t own =
          (ceil_div(group.rows, Width) + ceil_div(group.zero_rows, Width)) * params.n_blocks;
      const uint32_t end = scan_lanes(own, [](uint32_t a, uint32_t b) { return a + b; }),
                     all = __shfl_sync(~0u, end, 31);
      if (at.number < all) {
        if (const uint32_t within = at.number - (end - own); within < own) {
          tile = tile_of(params, group, within);
          *this = Scheduler{at.first, before, at.number + gridDim.x};
        }
        return;
      }
      at.number -= all;
    }
    if (lane_id() == 0) tile.rows = 0;
  }
};

}  // namespace gmg::portable
