// Gives each tile to the cluster group that will be free first, as an atomic counter would, but
// with no counter in memory. One warp of each block simulates the whole assignment, so all agree.
#pragma once

#include "kernels/gemm.h"
#include "kernels/shared/formats/warp_tile.cuh"

namespace gmg::sm90::gemm {

class GreedyScheduler {
 public:
  __device__ __forceinline__ explicit GreedyScheduler(uint32_t cluster_groups) {
#pragma unroll
    for (uint32_t i = 0; i < kEach; ++i)
      keys[i] = 32 * i + lane_id() < cluster_groups ? 32 * i + lane_id() : kAbsent;
  }

  // Returns the cluster group that will be free first, and books it for `cost`. Each cluster group
  // has room for a total of 2^25, which in rows is more than any result has.
  __device__ __forceinline__ uint32_t assign(uint32_t cost) {
    const uint32_t first = __reduce_min_sync(~0u, __vimin3_u32(keys[0], keys[1], keys[2]));
#pragma unroll
    for (uint32_t& key : keys) key += key == first ? cost * kTick : 0;
    return first % kTick;
  }

 private:
  static constexpr uint32_t kEach = kMaxClusterGroups / 32, kTick = 128, kAbsent = ~0u;
  static_assert(kEach == 3);

  uint32_t keys[kEach];  // when a cluster group is free, in ticks, plus its number
};

}  // namespace gmg::sm90::gemm
