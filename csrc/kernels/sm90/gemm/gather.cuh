// What the gathering producers and the fused epilogues share.
#pragma once

#include "kernels/sm90/gemm/block.cuh"

namespace gmg::sm90::gemm {

// base + index * stride, in one instruction. The compiler would hold each product in two registers.
__device__ __forceinline__ const uint8_t* indexed(const void* base, uint32_t index,
                                                  uint32_t stride) {
  const uint8_t* address;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(index), "r"(stride), "l"(base));
  return address;
}

// Gives `otherwise` unless `real`. The load stays where it is written, far ahead of its use.
__device__ __forceinline__ int load_token(const int* from, bool real, int otherwise) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.cg.s32 %0, [%1];}"
               : "+r"(otherwise)
               : "l"(from), "r"(uint32_t{real}));
  return otherwise;
}

// The first weight row of a box. Where gate and up lie in halves, a tile has 128 rows of each, and
// a thread gets the same rows of both.
template <class S>
__device__ __forceinline__ int first_row(const Block<S>& block, const Tile& tile, int box) {
  if (!block.p.epilogue.activation.halves()) return tile.n + 64 * box;
  const int half = S::kUnswapped ? box / 2 : box % 2, part = S::kUnswapped ? box % 2 : box / 2;
  return tile.n / 2 + 64 * part + half * (block.p.n / 2);
}

// Where the rows of that box's half end.
template <class S>
__device__ __forceinline__ int last_row(const Block<S>& block, int box) {
  const bool gate =
      block.p.epilogue.activation.halves() && (S::kUnswapped ? box / 2 : box % 2) == 0;
  return block.p.n >> gate;
}

}  // namespace gmg::sm90::gemm
