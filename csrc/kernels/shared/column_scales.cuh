// The scales of FP8 operands that are quantised by column, for a weight's gradient.
//
// Every thread of that GEMM fetches 32 of them in each stage, and shared memory's bandwidth binds
// it. So two adjacent columns' scales share a word. The even column's is the low half, as BF16. The
// odd column's is the whole word, as FP32, which then needs no unpacking.
#pragma once

#include <cstdint>

namespace gmg {

// Rounds both scales up, by less than 2^-6 of their values.
__device__ __forceinline__ uint32_t pack_scales(float even, float odd) {
  return __byte_perm(__float_as_uint(even) + 0xFFFF, __float_as_uint(odd) + 0xFFFF, 0x7632);
}

__device__ __forceinline__ float unpack_scale(uint32_t word, bool odd) {
  return __uint_as_float(odd ? word : word << 16);
}

// The index of a column's word. Those of every fourth pair of columns are adjacent, in fours.
__device__ __forceinline__ uint32_t scale_word_of(uint32_t column) {
  return column / 32 * 16 + column / 2 % 4 * 4 + column / 8 % 4;
}

}  // namespace gmg
