// The schedulers of a layer's two GEMMs, where the second does not wait for all of the first.
//
// SMs end gate and up far apart, since they differ in the bandwidth that they get. So the down
// projection's blocks, each of which starts when an SM is free, draw tiles from an atomic counter
// and wait only for that expert's activations. Every block of gate and up is running or done by
// then.
#pragma once

#include "kernels/sm90/gemm/scheduler.cuh"

namespace gmg::sm90::gemm {

template <class S>
struct DependentScheduler : TileScheduler<S> {
  using B = Block<S>;
  using B::memory, B::p, B::s, B::kTileSlots;

  static constexpr bool kDepends = true;

  const Dependency& dependency = p.dependency;
  int held_group = 0, held_rows = 0;  // of the last tile that is known to have begun

  __device__ int* stored(int group) const { return dependency.counters + 1 + group; }

  // Until every warp has taken the block's i-th tile, and so is done with the one before.
  __device__ __forceinline__ void await_start(int i) const {
    if (i >= 0) memory.tile_empty[uint32_t(i) % kTileSlots].wait(uint32_t(i) / kTileSlots % 2);
  }

  __device__ __forceinline__ void count_tile_before(int i) {
    if (i < 0) return;
    await_start(i);
    if (held_rows > 0 && lane_id() == 0) add_and_release(stored(held_group), held_rows);
    const Tile& tile = memory.tiles[uint32_t(i) % kTileSlots];
    held_group = tile.group, held_rows = tile.rows - tile.head;
    __syncwarp();
  }

  __device__ __forceinline__ void await_activations(const GemmGroup& group) const {
    while (load_and_acquire(stored(group.index)) != group.rows * dependency.awaited_tiles) continue;
  }

  // The number of the block's i-th tile. It is drawn no sooner than the pipeline needs it.
  __device__ __forceinline__ uint32_t number_of(int i) {
    if (dependency.awaited_tiles == 0)
      return count_tile_before(i - kTileSlots), blockIdx.x + i * gridDim.x;
    await_start(i - (p.k < s.stages * S::kStageK ? kTileSlots : 2));
    return __shfl_sync(~0u, lane_id() == 0 ? atomicAdd(dependency.counters, 1) : 0, 0);
  }

  __device__ __forceinline__ void run() {
    if (!dependency.counters) return TileScheduler<S>::run();
    if (dependency.awaited_tiles == 0) grid_dependency_wait();
    launch_dependents();
    int published = 0;
    uint32_t number = number_of(0), before = 0;
    this->scan_groups([&](const GemmGroup& group, bool) {
      const uint32_t own = this->tiles_across(group.rows) * s.n_blocks;
      const uint32_t end = before + scan_lanes(own, [](uint32_t a, uint32_t b) { return a + b; });
      before = __shfl_sync(~0u, end, 31);
#pragma unroll 1
      for (; number < before; number = number_of(++published)) {
        if (const uint32_t index = number - (end - own); index < own) {
          if (dependency.awaited_tiles > 0) await_activations(group);
          this->publish(this->share_of(this->tile_of(group, index)), published);
        }
        __syncwarp();
      }
    });
    if (lane_id() == 0) this->publish({}, published);
    __syncwarp();
    // So that this kernel's end implies the first one's.
    if (dependency.awaited_tiles > 0) return grid_dependency_wait();
#pragma unroll 1
    for (int i = published + 1 - kTileSlots; i <= published; ++i) count_tile_before(i);
  }
};

}  // namespace gmg::sm90::gemm
