// One warp finds its block's tiles from the groups' sizes.
//
// A group's rows are cut evenly, so that 1,040 become five tiles of 208 and none is nearly empty.
// Its tiles are numbered band by band, with the rows changing fastest within a band. The clusters
// take those numbers in turn, so at any time they share a few tiles of w and one band of x. Long
// tiles go instead to whichever cluster group of clusters will be free first.
#pragma once

#include "kernels/sm90/gemm/block.cuh"
#include "kernels/sm90/gemm/scheduler_greedy.cuh"

namespace gmg::sm90::gemm {

template <class S>
struct TileScheduler : Block<S> {
  using B = Block<S>;
  using B::memory, B::p, B::s;

  static constexpr bool kDepends = false;
  static constexpr uint32_t kBand = 12;
  static constexpr uint32_t kFixedCost = 64;  // of a tile, in rows

  // The blocks of a cluster that split a tile's rows.
  __device__ uint32_t sharers() const { return S::kGathers && s.shares_w ? s.cluster : 1; }

  __device__ uint32_t tiles_across(uint32_t rows) const {
    return rows > 0 ? s.cluster_rows.divide(rows - 1) + 1 : 0;
  }

  // How a group's rows are cut: into tiles of `least` steps, the first `wider` with one more.
  struct Cut {
    uint32_t rows, across, least, wider;
  };
  __device__ uint32_t step() const { return S::kStep * sharers(); }
  __device__ __forceinline__ Cut cut_of(uint32_t rows) const {
    const uint32_t across = tiles_across(rows), steps = ceil_div(rows, step());
    return {rows, across, steps / across, steps % across};
  }

  __device__ __forceinline__ Tile tile_at(const GemmGroup& group, bool zeros, const Cut& cut,
                                          uint32_t place, uint32_t n_block) const {
    const uint32_t start = (place * cut.least + min(place, cut.wider)) * step();
    const int row = group.row + (zeros ? group.rows : 0) + start;
    return {zeros ? -1 : group.index,
            int(sharers() > 1 ? n_block : n_block * s.cluster + blockIdx.y) * S::kWeightRows,
            row,
            p.split == Split::kRows ? row : group.index * p.rows + row,
            place == 0 ? group.head : 0,
            int(min((cut.least + (place < cut.wider)) * step(), cut.rows - start)),
            zeros ? 0 : group.k_begin,
            zeros ? 0 : group.k_end};
  }

  // Among the group's tiles, where it has `n_blocks` along n.
  __device__ __forceinline__ Tile tile_of(const GemmGroup& group, uint32_t number,
                                          uint32_t n_blocks) const {
    const uint32_t real = tiles_across(group.rows) * n_blocks;
    const bool zeros = number >= real;
    if (zeros) number -= real;
    const uint32_t rows = zeros ? group.zero_rows : group.rows;
    // Such tiles may be short, and a lone warp is slow at the divisions below.
    if (rows <= s.cluster_rows.value)
      return tile_at(group, zeros, {rows, 1, uint32_t(s.tokens), 0}, 0, number);
    const Cut cut = cut_of(rows);
    const uint32_t first = number / (kBand * n_blocks) * kBand,
                   band = min(cut.across - first, +kBand);
    number -= first * n_blocks;
    // Turning the order with each n spreads the wider tiles over all clusters.
    const uint32_t n_block = number / band;
    return tile_at(group, zeros, cut, first + (number + n_block) % band, n_block);
  }

  // A part may have no rows.
  __device__ __forceinline__ static Tile part_of(Tile tile, uint32_t part, uint32_t parts) {
    const int rows = round_up(ceil_div(uint32_t(tile.rows), parts), 64u), start = part * rows;
    tile.row += start, tile.out_row += start, tile.rows = min(rows, tile.rows - start);
    if (part > 0) tile.head = 0;
    return tile;
  }

  // This block's half of the rows. Without any it must still take its part in the loads.
  __device__ __forceinline__ Tile share_of(Tile tile) const {
    if (sharers() == 1) return tile;
    const int half = round_up(ceil_div(tile.rows, 2), S::kStep);
    if (blockIdx.y == 0) {
      tile.rows = min(tile.rows, half);
    } else if (tile.rows > half) {
      tile.row += half, tile.out_row += half, tile.rows -= half;
    } else {
      tile.head = tile.rows = 1;
    }
    return tile;
  }

  __device__ __forceinline__ void publish(const Tile& tile, uint32_t i) const {
    const uint32_t slot = i % B::kTileSlots;
    memory.tile_empty[slot].wait(~(i / B::kTileSlots) % 2);
    memory.tiles[slot] = tile;
    memory.tile_full[slot].arrive();
  }

  // Calls visit(group, last) with each 32 groups, one in each lane.
  template <class Visit>
  __device__ __forceinline__ void scan_groups(Visit visit) const {
    const GroupScanner scanner{p};
    const int groups = scanner.count();
    int last_end = p.first_row ? *p.first_row : 0;
    int64_t next = scanner.size_of(lane_id());
    scanner.prefetch();
#pragma unroll 1
    for (int first = 0; first < groups; first += 32) {
      const int64_t size = next;
      next = scanner.size_of(first + 32 + lane_id());
      if (!scanner.are_idle(first, size, last_end))
        visit(scanner.group_at(first + lane_id(), size, last_end), first + 32 >= groups);
    }
  }

  // These two return the number of the block's tiles.
  __device__ __forceinline__ uint32_t take_in_turn() const {
    uint32_t published = 0, number = blockIdx.x;  // among the tiles of the current 32 groups
    scan_groups([&](const GemmGroup& group, bool last) {
      const uint32_t own = (tiles_across(group.rows) + tiles_across(group.zero_rows)) * s.n_blocks;
      const uint32_t end = scan_lanes(own, [](uint32_t a, uint32_t b) { return a + b; }),
                     all = __shfl_sync(~0u, end, 31);
#pragma unroll 1
      for (;; number += gridDim.x) {
        // Where the last round would leave most clusters idle, they share its tiles.
        const uint32_t round = number - blockIdx.x;
        const uint32_t parts =
            last && round < all ? min(max(gridDim.x / (all - round), 1u), 4u) : 1;
        const uint32_t taken = round + blockIdx.x / parts, index = taken - (end - own);
        if (taken >= all) break;
        Tile tile{};
        if (index < own)
          tile = part_of(tile_of(group, index, s.n_blocks), blockIdx.x % parts, parts);
        if (tile.rows > 0) publish(share_of(tile), published);
        published += __any_sync(~0u, tile.rows > 0);
      }
      number -= all;
    });
    return published;
  }

  // Only where the groups split the rows. Then one has either rows or zeros.
  __device__ __forceinline__ uint32_t take_by_cost() const {
    GreedyScheduler greedy(gridDim.x / s.cluster_group);
    const uint32_t cluster_group = blockIdx.x / s.cluster_group;
    uint32_t published = 0;
    scan_groups([&](const GemmGroup& own, bool) {
#pragma unroll 1
      for (int lane = 0; lane < 32; ++lane) {
        const int index = __shfl_sync(~0u, own.index, lane), row = __shfl_sync(~0u, own.row, lane),
                  rows = __shfl_sync(~0u, own.rows + own.zero_rows, lane);
        if (rows == 0) continue;
        const bool zeros = index >= p.groups;
        const Cut cut = cut_of(rows);
#pragma unroll 1
        for (uint32_t first = 0, place = 0, n_block = 0; first < cut.across;) {
          const uint32_t width = (cut.least + (place < cut.wider)) * S::kStep;
          if (greedy.assign(zeros ? 1 : width + kFixedCost) == cluster_group) {
            const GemmGroup group{index, row, 0, 0, 0, 0, p.k};
            const Tile tile =
                tile_at(group, zeros, cut, place, n_block + blockIdx.x % s.cluster_group);
            if (lane_id() == 0) publish(share_of(tile), published);
            ++published;
          }
          if (++place < min(first + kBand, cut.across)) continue;
          if ((n_block += s.cluster_group) == s.n_blocks) n_block = 0, first += kBand;
          place = first;
        }
      }
    });
    return published;
  }

  __device__ __forceinline__ void run() const {
    // The other warps do nothing without a tile, so this wait serves them too.
    grid_dependency_wait();
    launch_dependents();
    const uint32_t published = s.cluster_group > 0 ? take_by_cost() : take_in_turn();
    if (lane_id() == 0) publish({}, published);
  }
};

}  // namespace gmg::sm90::gemm
