// The warps that add up a tile's sums, apply the epilogue and store.
#pragma once

#include "parts/combine.cuh"
#include "sm90/layer/block.cuh"

namespace gmg::sm90::layer {

template <class Format, class T>
struct Finisher : Block<Format> {
  using B = Block<Format>;
  using B::tile, B::p, B::header, B::sums, B::kTeam;

  __device__ __forceinline__ void run(Progress& progress, int team) const {
    const int thread = threadIdx.x % kTeam;
    uint32_t& tiles = progress.tiles;
    wait_for_previous_kernel();
    this->for_each_item(progress, [&](const Work& work, int begin, int end, uint32_t i) {
      if (const int count = __shfl_sync(~0u, work.count, 0); count > 0) {
        const auto& rows = this->await_rows(i);
        const ExpertEpilogue epilogue(p, tile, work.expert, count, Format::template gain<T>(),
                                      rows.scales);
        epilogue.prefetch(begin, end, threadIdx.x % (2 * kTeam));
        int stored = 0;
#pragma unroll 1
        for (int first = begin; first < end; first += tile.span, ++tiles) {
          if (tiles % 2 != team) continue;
          const auto column = epilogue.column(first, thread);
          header.sums_full[team].wait(tiles / 2 % 2);
          epilogue.write<kTeam>(sums(team), column, rows.group);
          warp_arrive(header.sums_empty[team]);
          ++stored;
        }
        if (this->feeds_next() && stored > 0 && lane_id() == 0)
          add_and_release(this->stored_tiles(work), stored);
      }
    });
  }

  // With one token, after the block's only item of the down projection.
  __device__ __forceinline__ void sum_slots() const {
    const ExpertSchedule& s = B::s;
    const int slot = s.row_blocks.divide(blockIdx.x),
              row_block = blockIdx.x - slot * s.row_blocks.value;
    if (slot >= s.groups) return;
    const int run = s.tiles_per_block * tile.span, begin = row_block * run;
    sum_if_last<2 * kTeam>({p, 0}, row_block, begin, min(begin + run, tile.part_rows),
                           threadIdx.x % (2 * kTeam));
  }
};

}  // namespace gmg::sm90::layer
