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

// A weight row's line in the tile. Where odd rows come `apart`, they follow each box's even rows,
// in an order that keeps eight adjacent rows in different banks.
__device__ __forceinline__ uint32_t line_of(uint32_t row, bool apart) {
  return apart ? row / 64 * 64 + (row % 64 / 2 ^ row % 2 * 36) : row;
}

// Where a consumer finds the scale groups of one of the tile's rows of 4-bit weights, from a value
// `k` of the stage on.
template <class S>
struct RowScales {
  const Block<S>& block;
  uint32_t place, start;  // the second is the row's in global memory, modulo 16

  __device__ __forceinline__ RowScales(const Block<S>& block, uint32_t row, uint32_t k = 0)
      : block(block),
        place(kept(S::kScalesAt + row * S::kScalePitch + byte(k))),
        start(S::kCopiesScales ? kept(row * block.p.w.scale_groups.row_bytes) : 0) {}

  __device__ uint32_t byte(uint32_t k) const {
    return S::Format::scale_byte(block.p.w.scale_groups, k);
  }

  // How far into their place the scales of the stage at k start. TMA brings a row's 16 bytes again
  // with each stage that needs some of them.
  __device__ __forceinline__ uint32_t offset(uint32_t k) const {
    return (start + byte(k)) & (!S::kCopiesScales || block.s.loads_scales ? 15 : 3);
  }

  // A stage's float scales may be half a word, so their offset changes with k.
  __device__ __forceinline__ StagedScales staged(uint32_t stage, uint32_t k) const {
    if constexpr (S::Format::kFloatScales) return {stage + place + offset(k), 0};
    return {stage + place + (offset(k) & ~3), S::Format::scale_selector(start % 4)};
  }
};

// Where the rows of that box's half end.
template <class S>
__device__ __forceinline__ int last_row(const Block<S>& block, int box) {
  const bool gate =
      block.p.epilogue.activation.halves() && (S::kUnswapped ? box / 2 : box % 2) == 0;
  return block.p.n >> gate;
}

}  // namespace gmg::sm90::gemm
