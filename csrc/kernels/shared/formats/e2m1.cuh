// Exact dequantising of E2M1 codes in registers, for GPUs without FP4 tensor cores.
//
// A code's three magnitude bits are moved to the two lowest exponent bits and the top mantissa bit
// of a 16-bit float, and its sign to the sign. That gives the code's value times a fixed power of
// two, subnormal codes included, with no table and no conversion.
//
// A word holds the codes n0 to n7, and pair j of the result holds (nj, nj+4). A dot product does
// not care for the order of k, so long as the other operand has the same order. `Word` is uint32_t
// or MultipliedWord.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#include "kernels/shared/device/bits.cuh"

namespace gmg::e2m1 {

// Eight values, two to a register.
struct Pairs {
  uint32_t pair[4];
};

// FP16 pairs hold value / kHalfFactor.
inline constexpr float kHalfFactor = 0x1p14f;

// Two E4M3 scales, from the low 16 bits or from the `high` ones.
__device__ __forceinline__ __half2 scales_to_half(uint32_t bytes, bool high = false) {
#if __CUDA_ARCH__ >= 890
  // The conversion can take either half for free, but not after a shift.
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(bytes));
  return __nv_cvt_fp8x2_to_halfraw2(high ? halves[1] : halves[0], __NV_E4M3);
#else
  // A byte with its sign spread, shifted, is its value * 2^-8. That makes 1.875 of NaN, which alone
  // overflows in the product, and infinity times zero is NaN again.
  const auto small =
      bit_cast<__half2>(permute_bytes(bytes, 0, high ? 0xB3A2 : 0x9180) << 7 & 0xBF80BF80);
  const auto zero = __hmul2(__hmul2(small, __float2half2_rn(36000.f)), __float2half2_rn(0.f));
  return __hfma2(small, __float2half2_rn(256.f), zero);
#endif
}

// code * scale / kHalfFactor. Exact for every E4M3 scale: a product has at most six significant
// bits and is a multiple of 2^-24, FP16's smallest step.
template <class Word>
__device__ __forceinline__ Pairs dequantize(Word codes, __half scale) {
  // Each code goes to a byte s000eem0. For a low nibble t, 240 - 14t has those bits with the sign
  // inverted, in one instruction fewer than shifts take; only -0 keeps its sign.
  const Word low{0xF0F0F0F0 - 14 * (codes & 0x0F0F0F0F)};
  const Word high{select_bits(0x80808080, codes, codes >> 3)};
  const auto times = [](uint32_t bytes, __half2 factor) {
    return bit_cast<uint32_t>(__hmul2(bit_cast<__half2>(bytes & 0x8E008E00), factor));
  };
  const __half2 plus = __half2half2(scale), minus = __hneg2(plus);
  return {{times(low << 8, minus), times(high << 8, plus), times(low, minus), times(high, plus)}};
}

// BF16 pairs with an E4M3 scale hold value / kBfloatFactor.
inline constexpr float kBfloatFactor = 0x1p7f;

template <class T>
inline constexpr float kFactor = std::is_same_v<T, __half> ? kHalfFactor : kBfloatFactor;

// Two E4M3 scales, from bytes 0 and 2, times 2^119. NaN becomes infinite. Adding to the exponent
// instead of multiplying would be wrong for zero and subnormal scales.
__device__ __forceinline__ __nv_bfloat162 spaced_scales_to_bfloat(uint32_t bytes) {
  // Shifted, a byte is its scale * 2^-120. That makes 480 of NaN, which alone overflows with a
  // further 9/8. The last factor is so near 8/9 that all others round back to the exact scale.
  uint32_t scales = times_bfloat(bytes << 4, bfloat_power_of_two(120));
  scales = times_bfloat(scales, __ushort_as_bfloat16(0x7B10));  // 9/8 * 2^119
  return bit_cast<__nv_bfloat162>(times_bfloat(scales, __ushort_as_bfloat16(0x3F64)));
}

// The same from the low 16 bits.
__device__ __forceinline__ __nv_bfloat162 scales_to_bfloat(uint32_t bytes) {
#if __CUDA_ARCH__ >= 890
  // Shifted, FP16's bits are the scale * 2^-112 in BF16.
  const uint32_t exact =
      times_bfloat(bit_cast<uint32_t>(scales_to_half(bytes)) >> 3, bfloat_power_of_two(112));
  return bit_cast<__nv_bfloat162>(times_bfloat(exact, bfloat_power_of_two(119)));
#else
  return spaced_scales_to_bfloat(__byte_perm(bytes, 0, 0x4140));
#endif
}

// code / kHalfFactor in FP16, and code * 2^-126 in BF16.
template <class T, class Word>
__device__ __forceinline__ Pairs spread(Word codes) {
  if constexpr (std::is_same_v<T, __half>) {
    constexpr uint32_t kBits = 0x8E008E00;
    const Word low{select_bits(0x80808080, codes << 4, codes << 1)};
    const Word high{select_bits(0x80808080, codes, codes >> 3)};
    return {{low << 8 & kBits, high << 8 & kBits, low & kBits, high & kBits}};
  } else {
    constexpr uint32_t kBits = 0x81C081C0;
    const Word low{select_bits(0x88008800, codes << 8, codes << 2)};
    const Word high{select_bits(0x88008800, codes, codes >> 6)};
    return {{low << 4 & kBits, low & kBits, high << 4 & kBits, high & kBits}};
  }
}

// code * factor * 2^-126, exactly.
template <class Word>
__device__ __forceinline__ Pairs dequantize(Word codes, __nv_bfloat16 factor) {
  Pairs values = spread<__nv_bfloat16>(codes);
#pragma unroll
  for (uint32_t& pair : values.pair) pair = times_bfloat(pair, factor);
  return values;
}

// The codes' own values.
template <class T>
__device__ __forceinline__ Pairs dequantize_unscaled(uint32_t codes) {
  if constexpr (std::is_same_v<T, __half>) {
    return dequantize(codes, __float2half(kHalfFactor));
  } else {
    return dequantize(codes, bfloat_power_of_two(126));
  }
}

// Scale `index` out of the four in a word.
__device__ __forceinline__ __half scale_at(uint32_t scales, int index) {
  const __half2 two = scales_to_half(scales, index / 2);
  return index % 2 ? two.y : two.x;
}

// The nearest code, ties to even, saturating at 6.
__device__ __forceinline__ uint32_t encode(float value) {
  const float magnitude = fminf(fabsf(value), 6.f);
  // Adding 2^(22 + octave) rounds to the octave's step and leaves the count of steps in the low
  // bits.
  const int octave = max(static_cast<int>(__float_as_uint(magnitude) >> 23) - 127, 0);
  const uint32_t steps = __float_as_uint(magnitude + __int_as_float((149 + octave) << 23)) & 7;
  return (steps + 2 * octave) | (__float_as_uint(value) >> 28 & 8);
}

}  // namespace gmg::e2m1
