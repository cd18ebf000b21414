// What the roles in a block of a gathering GEMM share, beyond what the grouped GEMM's do.
#pragma once

#include "kernels/fused_gemm.h"
#include "kernels/shared/formats/fragment.cuh"
#include "kernels/sm90/gemm/block.cuh"
#include "kernels/sm90/gemm/product.cuh"

namespace gmg::sm90::fused {

using grouped::Block, grouped::kBoxBytes, grouped::Tile;

struct Params : grouped::Params {
  Fusion fusion;
};

template <class S>
__device__ __forceinline__ const Fusion& fusion_of(const Block<S>& block) {
  return static_cast<const Params&>(block.params).fusion;
}

inline constexpr int kGatherThreads = 64;  // threads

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

// A tile has 256 rows of weights, in four boxes. A stage holds those, their scales or x's, and then
// blocks of x with lines of 128 bytes.
template <class E, int Tokens, WeightFormat Format, int XBlocks,
          Consumers Teams = Consumers::kCooperative>
struct RowShape : grouped::Shape<E, 2, Tokens, Teams, false, GemmSource::kTma, Format> {
  static constexpr bool kGathers = true, kSplitsK = false,
                        kDequantizes = Format != WeightFormat::kDense;
  static constexpr bool kScaled = kDequantizes, kFp4 = bits_of(Format) == 4;
  static constexpr int kXBlocks = XBlocks, kStageK = XBlocks * kGemmStageK / sizeof(E),
                       kLineBytes = kDequantizes ? kStageK * bits_of(Format) / 8 : 128;
  // A weight row's scales for a stage, and their place. FP4's come in whole words or in chunks of
  // 16 bytes, so they may lie some way into it.
  static constexpr int kScaleBytes =
                           kFp4 ? kStageK / (Format == WeightFormat::kNvfp4 ? 16 : 32) : 4,
                       kScalePitch = kFp4 ? 16 : 4;
  static constexpr bool kCopiesScales = kFp4 ? XBlocks == 2 : kDequantizes || sizeof(E) == 1;
  static constexpr int kScalesAt = 256 * kLineBytes,
                       kWBytes =
                           kScalesAt + (kDequantizes || sizeof(E) == 1 ? 256 * kScalePitch : 0);
};

template <class E>
struct GradientShape : grouped::Shape<E, 2, 192, Consumers::kPingPong, false> {
  static constexpr bool kGathers = true, kSplitsK = true, kFp4 = false, kCopiesScales = false;
  // Its loader cannot trail as GatherProducer does: any number of tiles in a row may have no stage.
  static constexpr bool kNeedsFence = true;
  static constexpr int kXBlocks = 1, kKAlignment = 1;
};

// The first weight row of a box. Where gate and up lie in halves, a tile has 128 rows of each, and
// a thread gets the same rows of both.
template <class S>
__device__ __forceinline__ int first_row(const Block<S>& block, const Tile& tile, int box) {
  if (!fusion_of(block).activation.halves()) return tile.n + 64 * box;
  const int half = S::kUnswapped ? box / 2 : box % 2, part = S::kUnswapped ? box % 2 : box / 2;
  return tile.n / 2 + 64 * part + half * (block.p.n / 2);
}

// Where the rows of that box's half end.
template <class S>
__device__ __forceinline__ int last_row(const Block<S>& block, int box) {
  const bool gate =
      fusion_of(block).activation.halves() && (S::kUnswapped ? box / 2 : box % 2) == 0;
  return block.p.n >> gate;
}

}  // namespace gmg::sm90::fused
