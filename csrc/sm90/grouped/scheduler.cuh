// One warp finds its block's tiles from the groups' sizes.
//
// A group's rows are cut evenly, so that 1,040 become five tiles of 208 and none is nearly empty.
// Its tiles are numbered band by band, with the rows changing fastest within a band. The clusters
// take those numbers in turn, so at any time they share a few tiles of w and one band of x.
#pragma once

#include "device/launch.cuh"
#include "sm90/grouped/block.cuh"

namespace gmg::sm90::grouped {

template <class S>
struct Scheduler : Block<S> {
  using B = Block<S>;
  using B::memory, B::p, B::s;

  static constexpr uint32_t kBand = 12;

  // The blocks of a cluster that split a tile's rows.
  __device__ uint32_t sharers() const { return S::kGathers && s.shares_w ? s.cluster : 1; }

  __device__ uint32_t tiles_across(uint32_t rows) const {
    return ceil_div(rows, s.tokens * sharers());
  }

  __device__ __forceinline__ Tile tile_of(const GemmGroup& group, uint32_t number) const {
    const uint32_t real = tiles_across(group.rows) * s.n_blocks;
    const bool zeros = number >= real;
    if (zeros) number -= real;
    const uint32_t rows = zeros ? group.zero_rows : group.rows, across = tiles_across(rows);
    const uint32_t first = number / (kBand * s.n_blocks) * kBand,
                   band = min(across - first, +kBand);
    number -= first * s.n_blocks;
    // Turning the order with each n spreads the wider tiles over all clusters.
    const uint32_t n_block = number / band, place = first + (number + n_block) % band;
    const uint32_t step = S::kStep * sharers(), steps = ceil_div(rows, step),
                   least = steps / across, wider = steps - least * across;
    const uint32_t start = (place * least + min(place, wider)) * step;
    const int row = group.row + (zeros ? group.rows : 0) + start;
    return {zeros ? -1 : group.index,
            int(sharers() > 1 ? n_block : n_block * s.cluster + blockIdx.y) * S::kWeightRows,
            row,
            p.split == Split::kRows ? row : group.index * p.rows + row,
            place == 0 ? group.head : 0,
            int(min((least + (place < wider)) * step, rows - start)),
            zeros ? 0 : group.k_begin,
            zeros ? 0 : group.k_end};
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

  __device__ __forceinline__ void run() const {
    uint32_t published = 0, number = blockIdx.x;  // among the tiles of the current 32 groups
    const GroupScanner scanner{p};
    const int groups = scanner.count();
    // The other warps do nothing without a tile, so this wait serves them too.
    wait_for_previous_kernel();
    allow_next_kernel();
    int last_end = p.first_row ? *p.first_row : 0;
    int64_t next = scanner.size_of(lane_id());
#pragma unroll 1
    for (int first = 0; first < groups; first += 32) {
      const GemmGroup group = scanner.group_at(first + lane_id(), next, last_end);
      next = scanner.size_of(first + 32 + lane_id());
      const uint32_t own = (tiles_across(group.rows) + tiles_across(group.zero_rows)) * s.n_blocks;
      const uint32_t end = scan_lanes(own, [](uint32_t a, uint32_t b) { return a + b; }),
                     all = __shfl_sync(~0u, end, 31);
      const bool last = first + 32 >= groups;
#pragma unroll 1
      for (;; number += gridDim.x) {
        // Where the last round would leave most clusters idle, they share its tiles.
        const uint32_t round = number - blockIdx.x;
        const uint32_t parts =
            last && round < all ? min(max(gridDim.x / (all - round), 1u), 4u) : 1;
        const uint32_t taken = round + blockIdx.x / parts, index = taken - (end - own);
        if (taken >= all) break;
        Tile tile{};
        if (index < own) tile = part_of(tile_of(group, index), blockIdx.x % parts, parts);
        if (tile.rows > 0) publish(share_of(tile), published);
        published += __any_sync(~0u, tile.rows > 0);
      }
      number -= all;
    }
    if (lane_id() == 0) publish({}, published);
  }
};

}  // namespace gmg::sm90::grouped
