// INT4 weights, read from compressed-tensors' own layout. A value is (code - 8 - zero point) *
// scale.
//
// The difference is exact. Where a kernel multiplies it by the scale in 16 bits, the scale and the
// product are each rounded to that type.
#pragma once

#include "kernels/shared/formats/float_scales.cuh"

namespace gmg {

// With `Ragged`, rows may start at any multiple of 8 bytes, as they do with one scale each and a K
// that is an odd multiple of 16.
template <bool Ragged>
struct Int4In : FormatOf<spec_number("INT4")>, LaneRuns, FloatScales {
  using RaggedForm = Int4In<true>;
  static constexpr bool kRagged = Ragged;

  template <class T>
  static constexpr float kFactor = std::is_same_v<T, __nv_bfloat16> ? 64.f : 1.f;

  template <class T>
  __device__ __forceinline__ static PairOf<T> pair_of(float low, float high) {
    if constexpr (kIsHalf<T>)
      return __floats2half2_rn(low, high);
    else
      return __floats2bfloat162_rn(low, high);
  }

  // From a scale and a zero point to that scale and the offset that `centered` takes.
  template <class T>
  __device__ __forceinline__ static PairOf<T> with_offset(PairOf<T> group) {
    return __hfma2(group, pair_of<T>(1.f, -1 / kFactor<T>),
                   pair_of<T>(0.f, kIsHalf<T> ? -72.f : -8 / kFactor<T>));
  }

  // What `dequantize` takes.
  template <class T, int Count>
  __device__ __forceinline__ static void prepare(const ScaleGroups& groups,
                                                 const Stored (&stored)[Count],
                                                 PairOf<T> (&prepared)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; ++i) prepared[i] = bit_cast<PairOf<T>>(stored[i].first);
    if (groups.float32 || groups.bfloat16 == kIsHalf<T>) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const float2 values = values_of(groups, stored[i]);
        prepared[i] = pair_of<T>(values.x, values.y);
      }
    }
#pragma unroll
    for (PairOf<T>& group : prepared) group = with_offset<T>(group);
  }

  // (code - 8 - zero point) / kFactor. A code in either nibble of a value's low byte is a whole
  // number of that value's smallest steps: above 1,024 or 64 in FP16, and above zero in BF16.
  template <class T>
  __device__ __forceinline__ static e2m1::Pairs centered(uint32_t codes, T offset) {
    return centered_pairs<T>(codes, {offset, offset});
  }

  // With an offset for each half of the word.
  template <class T>
  __device__ __forceinline__ static e2m1::Pairs centered_pairs(uint32_t codes, PairOf<T> offsets) {
    using Pair = PairOf<T>;
    e2m1::Pairs values;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t word = codes >> j / 2 * 8, mask = j % 2 ? 0x00F000F0 : 0x000F000F;
      Pair own = offsets;
      if constexpr (kIsHalf<T>) {
        if (j % 2 == 0) own = __hadd2(own, pair_of<T>(-960.f, -960.f));
        own =
            __hadd2(bit_cast<Pair>(select_bits(mask, word, j % 2 ? 0x54005400 : 0x64006400)), own);
      } else {
        const float step = j % 2 ? 0x1p123f : 0x1p127f;
        own = __hfma2(bit_cast<Pair>(word & mask), pair_of<T>(step, step), own);
      }
      values.pair[j] = bit_cast<uint32_t>(own);
    }
    return values;
  }

  template <class Pair>
  __device__ __forceinline__ static e2m1::Pairs dequantize(uint32_t codes, Pair group) {
    e2m1::Pairs values = centered(codes, group.y);
#pragma unroll
    for (uint32_t& pair : values.pair)
      pair = bit_cast<uint32_t>(__hmul2(bit_cast<Pair>(pair), Pair{group.x, group.x}));
    return values;
  }

  // In BF16, with no zero point and a scale below 2, one product gives what `dequantize` does.
  struct FoldedScale {
    __nv_bfloat162 steps, offset;  // the first has the low nibble's and the high one's

    // Whether all of a warp's prepared groups have the offset -1/8, and no top bit of exponent.
    __device__ __forceinline__ static bool serves(const __nv_bfloat162 (&prepared)[4]) {
      uint32_t bits = 0;
#pragma unroll
      for (const auto& group : prepared) bits |= bit_cast<uint32_t>(group) ^ 0xBE000000;
      return __all_sync(~0u, (bits & 0xFFFF4000) == 0);
    }

    __device__ __forceinline__ void set(__nv_bfloat16 scale) {
      steps = __hmul2({scale, scale}, pair_of<__nv_bfloat16>(0x1p127f, 0x1p123f));
      offset = __hmul2({scale, scale}, pair_of<__nv_bfloat16>(-0.125f, -0.125f));
    }

    __device__ __forceinline__ e2m1::Pairs dequantize(uint32_t codes) const {
      e2m1::Pairs values;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint32_t word = codes >> j / 2 * 8 & (j % 2 ? 0x00F000F0 : 0x000F000F);
        const __nv_bfloat16 step = j % 2 ? steps.y : steps.x;
        values.pair[j] =
            bit_cast<uint32_t>(__hfma2(bit_cast<__nv_bfloat162>(word), {step, step}, offset));
      }
      return values;
    }
  };

  __device__ static uint32_t scale_selector(uint32_t offset) { return offset; }

  // For groups of at least 128. A byte up to 16 is so many times 2^-9 in E4M3.
  struct Fp8Run {
    static constexpr bool kSharesUnit = false, kHasTable = false;
    float unit;
    uint32_t zero;  // in each byte: 128 plus the code that stands for 0

    Fp8Run() = default;
    __device__ Fp8Run of_lane(int c) const {
      Fp8Run run;
      return run.zero = __shfl_sync(~0u, zero, c, 4), run;
    }

    __device__ __forceinline__ Fp8Run(const ScaleGroups& groups, uint32_t address, uint32_t) {
      const uint32_t word = load_shared<uint32_t>(address & ~3) >> address % 4 * 8;
      const float2 group =
          values_of(groups, {word & (groups.log_bytes > 1 ? ~0u : 0xFFFF),
                             groups.log_bytes > 2 ? load_shared<uint32_t>(address + 4) : 0});
      unit = group.x * 0x1p9f;
      zero = __byte_perm(__float_as_uint(group.y + (0x1p23f + 136)), 0, 0);
    }

    __device__ __forceinline__ uint2 convert(uint32_t codes, int) const {
      const auto four = [&](uint32_t word) {
        const uint32_t below = zero - (word & 0x0F0F0F0F);
        return select_bits(0x80808080, below, __vabsdiffu4(below, 0x80808080));
      };
      return {four(codes), four(codes >> 4)};
    }
  };

  template <class T, int N, int Pitch, int Max>
  __device__ __forceinline__ static void multiply(float (&sum)[2][Max][4],
                                                  const WarpTile& warp_tile) {
    constexpr int kHeld = Pitch == 64 || Ragged ? 2 : 4;
    const uint32_t row_step = Ragged ? warp_tile.weight_step : 8 * Pitch;
    Stored stored[4];
    PairOf<T> groups[4];
    read(warp_tile.groups, stored,
         [&](int r) { return warp_tile.scales[r / 2] + r % 2 * warp_tile.scale_step; });
    prepare<T>(warp_tile.groups, stored, groups);
    if constexpr (Pitch == 128 && !kIsHalf<T>) {
      if (FoldedScale::serves(groups)) [[likely]] {
        FoldedScale folded[4];
        return multiply_runs<T, N, kHeld>(
            sum, warp_tile, row_step, [&](int r) { folded[r].set(groups[r].x); },
            [&](int r, uint32_t codes, int) { return folded[r].dequantize(codes); });
      }
    }
    multiply_runs<T, N, kHeld>(
        sum, warp_tile, row_step, [](int) {},
        [&](int r, uint32_t codes, int) { return dequantize(codes, groups[r]); });
  }
};

using Int4 = Int4In<false>;

}  // namespace gmg
