// Deals tiles of unequal cost as tickets would, but with no counter in memory: one warp of each
// block plays the whole deal through, and all arrive at the same one.
#pragma once

#include "core/grouped_gemm.h"
#include "formats/slice.cuh"

namespace gmg::sm90::grouped {

class Dealer {
 public:
  __device__ __forceinline__ explicit Dealer(uint32_t crews) {
#pragma unroll
    for (uint32_t i = 0; i < kEach; ++i)
      keys[i] = 32 * i + lane_id() < crews ? 32 * i + lane_id() : kAbsent;
  }

  // Returns the crew that will be free first, and books it for `cost`. Each crew has room for a
  // total of 2^25, which in rows is more than any result has.
  __device__ __forceinline__ uint32_t deal(uint32_t cost) {
    const uint32_t first = __reduce_min_sync(~0u, __vimin3_u32(keys[0], keys[1], keys[2]));
#pragma unroll
    for (uint32_t& key : keys) key += key == first ? cost * kTick : 0;
    return first % kTick;
  }

 private:
  static constexpr uint32_t kEach = kMostCrews / 32, kTick = 128, kAbsent = ~0u;
  static_assert(kEach == 3);

  uint32_t keys[kEach];  // when a crew is free, in ticks, plus its number
};

}  // namespace gmg::sm90::grouped
