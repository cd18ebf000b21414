// The warps that add up a tile's sums, apply the epilogue and store.
#pragma once

#include "kernels/shared/device/prefetch.cuh"
#include "kernels/shared/epilogue/combine.cuh"
#include "kernels/shared/input.cuh"
#include "kernels/sm90/skinny_gemm/block.cuh"

namespace gmg::sm90::skinny {

template <class Format, class T>
struct EpilogueWarps : Block<Format> {
  using B = Block<Format>;
  using B::tile, B::p, B::header, B::sums, B::kWarpgroup;

  // What depends on no routing, while that is under way.
  __device__ __forceinline__ void start_on_shared_expert(int warp) const {
    if (p.activation.is_none()) return;
    if (warp >= 6 && lane_id() == 0) prefetch_appended(B::all.gemms[warp - 6].gemm.weights);
    __syncwarp();
#pragma unroll 1
    for (int token = warp * gridDim.x + blockIdx.x; p.slots.gate.data && token < p.slots.tokens;
         token += 8 * gridDim.x) {
      const float gate = gate_of<T>(p, token);
      if (lane_id() == 0) p.table.gates[token] = gate;
    }
  }

  __device__ __forceinline__ void run(Progress& progress, int warpgroup) const {
    const int thread = threadIdx.x % kWarpgroup;
    uint32_t& tiles = progress.tiles;
    grid_dependency_wait();
    this->for_each_work_tile(progress, [&](const Work& work, int begin, int end, uint32_t i) {
      if (const int count = __shfl_sync(~0u, work.count, 0); count > 0) {
        const auto& rows = this->await_rows(i);
        const SkinnyEpilogue epilogue(p, tile, work.expert, count, kSkinnyFactor<Format, T>,
                                      rows.scales);
        epilogue.prefetch(begin, end, threadIdx.x % (2 * kWarpgroup));
        int stored = 0;
#pragma unroll 1
        for (int first = begin; first < end; first += tile.span, ++tiles) {
          if (tiles % 2 != warpgroup) continue;
          const auto column = epilogue.column(first, thread);
          header.sums_full[warpgroup].wait(tiles / 2 % 2);
          epilogue.write<kWarpgroup>(sums(warpgroup), column, rows.group);
          warp_arrive(header.sums_empty[warpgroup]);
          ++stored;
        }
        if (this->feeds_next() && stored > 0 && lane_id() == 0)
          add_and_release(this->stored_tiles(work), stored);
      }
    });
  }

  // With one token, after the block's only work tile of the down projection.
  __device__ __forceinline__ void sum_slots() const {
    const SkinnySchedule& s = B::s;
    const int slot = s.row_blocks.divide(blockIdx.x),
              row_block = blockIdx.x - slot * s.row_blocks.value;
    if (slot >= s.groups) return;
    const int range = s.tiles_per_block * tile.span, begin = row_block * range;
    sum_if_last<2 * kWarpgroup>({p, 0}, row_block, begin, min(begin + range, tile.part_rows),
                                threadIdx.x % (2 * kWarpgroup));
  }
};

}  // namespace gmg::sm90::skinny
