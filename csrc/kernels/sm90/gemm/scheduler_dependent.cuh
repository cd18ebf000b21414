// The schedulers of a layer's two GEMMs, where the second does not wait for all of the first.
//
// SMs end gate and up far apart, since they differ in the bandwidth that they get. So the down
// projection's blocks, each of which starts when an SM is free, draw tiles from an atomic counter
// and wait only for that expert's activations. Every block of gate and up is running or done by
// then.
//
// The down projection may go through its columns in stripes. The combine then runs beside it, and
// takes each stripe out of L2 before that is written to memory.
#pragma once

#include "kernels/sm90/gemm/scheduler.cuh"

namespace gmg::sm90::gemm {

template <class S>
struct DependentScheduler : TileScheduler<S> {
  using B = Block<S>;
  using B::memory, B::p, B::s, B::kTileSlots;

  static constexpr bool kDepends = true;

  const Dependency& dependency = p.dependency;
  uint32_t number = 0;           // the block's next, which stands for `drawn_tiles` along n
  int published = 0, begun = 0;  // the block's tiles; every warp has taken the second so many
  // Rows of tiles that have begun, and the counter that they are yet to be added to.
  int held_rows = 0, held_counter = 0;
  uint32_t complete = 0;  // bit j says that the j-th 32 groups have all their activations

  __device__ bool is_second() const { return dependency.awaited_tiles > 0; }
  __device__ bool has_stripes() const { return S::kGathers && dependency.stripe_tiles > 0; }

  // Waits until so many tiles have begun. A warp that has taken one has stored those before it.
  __device__ __forceinline__ void await_begun(int tiles) {
#pragma unroll 1
    for (; begun < tiles; ++begun) {
      const uint32_t slot = uint32_t(begun) % kTileSlots;
      memory.tile_empty[slot].wait(uint32_t(begun) / kTileSlots % 2);
      if (is_second() && !has_stripes()) continue;
      const Tile& tile = memory.tiles[slot];
      const int counter = tile.rows == 0  ? 0
                          : has_stripes() ? Dependency::kStripes +
                                                uint32_t(tile.n) / (s.drawn_tiles * S::kWeightRows)
                                          : Dependency::kGroups + tile.group;
      if (counter != held_counter) {
        if (held_rows > 0 && lane_id() == 0)
          add_and_release(dependency.counters + held_counter, held_rows);
        held_counter = counter, held_rows = 0;
      }
      held_rows += tile.rows - tile.head;
      __syncwarp();
    }
  }

  // By the whole warp.
  __device__ __forceinline__ void hand_out(const Tile& tile) {
    await_begun(published + 1 - kTileSlots);
    if (lane_id() == 0) this->publish(tile, published);
    __syncwarp();
    ++published;
  }

  // It is drawn no sooner than the pipeline needs it.
  __device__ __forceinline__ uint32_t next_number() {
    if (!is_second()) return blockIdx.x + published * gridDim.x;
    await_begun(published - s.tiles_ahead);
    return __shfl_sync(
        ~0u, lane_id() == 0 ? atomicAdd(dependency.counters + Dependency::kNextTile, 1) : 0, 0);
  }

  // Each lane has a group, and one `needs` its own.
  __device__ __forceinline__ void await_activations(const GemmGroup& group, bool needs) {
    const int* stored = dependency.counters + Dependency::kGroups + group.index;
    const uint32_t bit = 1 << __shfl_sync(~0u, group.index, 0) / 32;
#pragma unroll 1
    while (!(complete & bit)) {
      const bool lacks =
          group.rows > 0 && load_and_acquire(stored) != group.rows * dependency.awaited_tiles;
      if (!__any_sync(~0u, lacks)) complete |= bit;
      if (!__any_sync(~0u, lacks && needs)) break;
    }
    __syncwarp();
  }

  // Hands out the block's tiles in a stripe of 32 groups, whose numbers run from `start` to what it
  // returns. Without stripes, all columns are the first one's.
  __device__ __forceinline__ uint32_t serve(const GemmGroup& group, uint32_t start, int stripe) {
    const uint32_t own = this->tiles_across(group.rows) * s.draws_in_stripe,
                   end = start + scan_lanes(own, [](uint32_t a, uint32_t b) { return a + b; }),
                   all = __shfl_sync(~0u, end, 31);
#pragma unroll 1
    for (; number < all; number = next_number()) {
      const uint32_t index = number - (end - own);
      if (is_second()) await_activations(group, index < own);
      Tile tile{};
      if (index < own) tile = this->share_of(this->tile_of(group, index, s.draws_in_stripe));
      const auto found = [](int field) { return __reduce_max_sync(~0u, field); };
      const int expert = found(tile.group), row = found(tile.row), rows = found(tile.rows),
                head = S::kGathers ? found(tile.head) : 0;
      int n = (found(tile.n) + stripe * S::kWeightRows) * s.drawn_tiles, part = 0;
      // The parts of k take turns, as if they lay side by side along n.
      if (S::kGathers && p.k_parts.log > 0) {
        part = n / S::kWeightRows & ((1 << p.k_parts.log) - 1);
        n = (n / S::kWeightRows >> p.k_parts.log) * S::kWeightRows;
      }
      const int k = part * p.k_parts.length,
                k_end = S::kGathers && p.k_parts.log > 0 ? min(k + p.k_parts.length, p.k) : p.k;
#pragma unroll 1
      for (int i = 0; i < s.drawn_tiles && n < p.n; ++i, n += S::kWeightRows)
        hand_out({expert, n, row, row + part * p.rows, head, rows, k, k_end});
    }
    return all;
  }

  // A later stripe's draws lie far apart, and a lone warp has no time to scan the groups between.
  // So it notes in the first stripe where each 32 groups start.
  __device__ __forceinline__ void serve_stripes() {
    uint32_t in_stripe = 0, before = 0;  // the second is of the lane-th 32 groups
    int rows_before = 0;
    this->scan_groups([&](const GemmGroup& group, bool) {
      in_stripe = serve(group, in_stripe, 0);
      if (!has_stripes()) return;
      const int end = __shfl_sync(~0u, group.row + group.rows, 31);
      if (lane_id() > group.index / 32) before = in_stripe, rows_before = end;
    });
    if (!has_stripes()) return;
    const GroupScanner scanner{p};
#pragma unroll 1
    for (int stripe = 1; stripe * s.drawn_tiles < s.n_blocks; ++stripe) {
#pragma unroll 1
      for (const uint32_t start = stripe * in_stripe; number < start + in_stripe;) {
        const int chunk = __popc(__ballot_sync(~0u, start + before <= number)) - 1,
                  own = 32 * chunk + lane_id();
        int last_end = __shfl_sync(~0u, rows_before, chunk);
        serve(scanner.group_at(own, scanner.size_of(own), last_end),
              start + __shfl_sync(~0u, before, chunk), stripe);
      }
    }
  }

  __device__ __forceinline__ void run() {
    if (!dependency.counters) return TileScheduler<S>::run();
    if (!is_second()) grid_dependency_wait();
    launch_dependents();
    number = next_number();
    serve_stripes();
    hand_out({});
    await_begun(published);
    // So that this kernel's end implies the first one's.
    if (is_second()) grid_dependency_wait();
  }
};

}  // namespace gmg::sm90::gemm
