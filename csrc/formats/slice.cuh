// What a weight format gives the expert GEMM: how one warp multiplies its slice of a stage.
//
// A slice is 32 weight rows by 64 bytes (transposed: 32 of K by 32 rows) and is mma's A, in two row
// tiles. The tokens are B, in tiles of eight. A format is a struct with:
//
//   kFormat             its WeightFormat
//   x_offset(t, chunk)  where 16-byte chunk `chunk` of token t's share of K lies in the slice's x
//   multiply<T, N>(sum, slice)   adds the product for the first N tiles of tokens
//   gain<T>()           what the sums must be multiplied by
#pragma once

#include "core/weights.h"
#include "device/async_copy.cuh"
#include "device/mma.cuh"

namespace gmg {

// Addresses in shared memory.
struct Slice {
  uint32_t weights, x;
  // The first scale of row g in each row tile, and the distance to row g + 8. FP8's is 0 if it has
  // no block scales.
  uint32_t scales[2], scale_step;
};

// Where a 16-byte chunk lies among lines of 64 bytes, so that loads meet no bank conflict.
__device__ __forceinline__ uint32_t chunk_offset(uint32_t line, uint32_t chunk) {
  return line * 64 + (chunk ^ (line / 2 % 4)) * 16;
}

__device__ __forceinline__ uint32_t lane_id() { return threadIdx.x % 32; }

// Word c of chunks 2 * half and 2 * half + 1 in rows g and g + 8, in the order of mma's A.
__device__ __forceinline__ Words<4> load_weight_words(const Slice& slice, int tile, int half) {
  return load_matrices(slice.weights + tile * 16 * 64 +
                       (chunk_offset(lane_id() % 16, lane_id() / 16) ^ 32 * half));
}

template <class T>
inline constexpr bool kIsHalf = std::is_same_v<T, __half>;

}  // namespace gmg
