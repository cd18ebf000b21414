// The warps that add up a tile's sums, apply the epilogue and store.
#pragma once

#include "portable/combine.cuh"
#include "sm90/layer/block.cuh"

namespace gmg::sm90::layer {

template <class Format, class T>
struct Finisher : Block<Format> {
  using B = Block<Format>;
  using B::tile, B::p, B::header, B::sums, B::kTeam;

  __device__ __forceinline__ void run(int team) const {
    const int thread = threadIdx.x % kTeam;
    uint32_t tiles = 0;
    wait_for_previous_kernel();
    this->for_each_item([&](const Work& work, int begin, int end, uint32_t i) {
      if (const int count = work.count; count > 0) {
        const auto& rows = this->await_rows(i);
        const ExpertEpilogue epilogue(p, tile, work.expert, count, Format::template gain<T>(),
                                      rows.scales);
        epilogue.prefetch(begin, end, threadIdx.x % (2 * kTeam));
#pragma unroll 1
        for (int first = begin; first < end; first += tile.span, ++tiles) {
          if (tiles % 2 != team) continue;
          const auto column = epilogue.column(first, thread);
          header.sums_full[team].wait(tiles / 2 % 2);
          asm volatile("" ::: "memory");
          epilogue.write<kTeam>(sums(team), column, rows.group);
          warp_arrive(header.sums_empty[team]);
        }
      }
      if (p.source == RowSource::kSumToken)
        sum_if_last<2 * kTeam>(p, work.row_block, begin, end, threadIdx.x % (2 * kTeam));
    });
  }
};

}  // namespace gmg::sm90::layer
