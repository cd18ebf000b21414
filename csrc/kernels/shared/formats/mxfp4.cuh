// MXFP4 weights, dequantised exactly in registers from the checkpoint's own layout. The scale byte
// 0, which is 2^-127, counts as zero.
#pragma once

#include "kernels/shared/formats/fragment.cuh"

namespace gmg {

struct Mxfp4 : FormatOf<spec_number("MXFP4")>, MatrixLoads {
  // FP16 lacks the range of E8M0. Where it must hold the weights, they are exact for scales from
  // 2^-29 to 2^7. Larger scales give NaN, so only a layer may do that: it computes such tokens
  // again in FP32. Under smaller ones, weights are off by up to 2^-28.
  template <class T>
  static constexpr float kFactor = kIsHalf<T> ? 0x1p-6f : 1.f;

  __device__ __forceinline__ static __half2 half_scales(float low, float high) {
    constexpr float kInverse = 1 / kFactor<__half>;
    const __half2 two = __floats2half2_rn(low * kInverse, high * kInverse);
    return __hfma2(__hmul2(two, __float2half2_rn(4.f)), __float2half2_rn(0.f), two);
  }

  template <class T>
  __device__ __forceinline__ static T scale(uint32_t byte, int) {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(byte << 23);
    } else if constexpr (kIsHalf<T>) {
      return half_scales(__uint_as_float(byte << 23), 0.f).x;
    } else {
      return __ushort_as_bfloat16(byte << 7);
    }
  }

  __device__ static uint32_t scale_selector(uint32_t offset) { return offset * 0x1111 + 0x1100; }

  template <class T>
  __device__ __forceinline__ static PairOf<T> scale_pair(uint32_t low, uint32_t high,
                                                         uint32_t selector, int pair) {
    const uint32_t two = permute_bytes(low, high, selector + 0x2222 * (pair % 2)) << 7 & 0x7F807F80;
    if constexpr (kIsHalf<T>) {
      return half_scales(__uint_as_float(two << 16), __uint_as_float(two & 0xFFFF0000));
    } else {
      return bit_cast<__nv_bfloat162>(two);
    }
  }

  template <class Word, class T>
  __device__ __forceinline__ static e2m1::Pairs dequantize(Word codes, T scale) {
    e2m1::Pairs values = e2m1::spread<T>(codes);
#pragma unroll
    for (uint32_t& pair : values.pair) {
      if constexpr (kIsHalf<T>) {
        const __half2 code = __hmul2(bit_cast<__half2>(pair), __float2half2_rn(e2m1::kHalfFactor));
        pair = bit_cast<uint32_t>(__hmul2(code, __half2half2(scale)));
      } else {
        pair = times_bfloat(times_bfloat(pair, bfloat_power_of_two(126)), scale);
      }
    }
    return values;
  }

  // Under the largest scale of a row's two runs, the code 6 becomes 384. Groups up to 14 octaves
  // below that are exact, and smaller ones are rounded.
  struct Fp8Run {
    static constexpr bool kSharesUnit = true, kHasTable = true;
    float unit;
    uint32_t exponents, entries;  // a group's entry lies 8 bytes earlier for each step of exponent

    // The eight magnitudes of a group that is `octaves` below the largest.
    __device__ __forceinline__ static uint2 entry(uint32_t octaves) {
      const float one = __uint_as_float((133 - min(octaves, 32u)) << 23);
      const auto four = [&](float4 codes) {
        return __nv_fp8x4_e4m3(float4{codes.x * one, codes.y * one, codes.z * one, codes.w * one})
            .__x;
      };
      return {four({0.f, 0.5f, 1.f, 1.5f}), four({2.f, 3.f, 4.f, 6.f})};
    }

    Fp8Run() = default;
    __device__ __forceinline__ Fp8Run(const ScaleGroups&, uint32_t address, uint32_t table) {
      exponents = __funnelshift_r(load_shared<uint32_t>(address & ~3),
                                  load_shared<uint32_t>((address & ~3) + 4), 8 * address);
      const uint32_t two = __vmaxu2(exponents, exponents << 8), own = max(two, two << 16);
      const uint32_t largest = max(own, __shfl_xor_sync(~0u, own, 2)) >> 24;
      unit = __uint_as_float(largest << 23) * 0x1p-6f, entries = table + 8 * largest;
    }

    __device__ __forceinline__ Fp8Run of_lane(int c) const {
      Fp8Run run;
      run.exponents = __shfl_sync(~0u, exponents, c, 4);
      return run.entries = __shfl_sync(~0u, entries, c, 4), run;
    }

    // A byte permute looks the magnitudes up in the group's entry.
    __device__ __forceinline__ uint2 convert(uint32_t codes, int chunk) const {
      uint32_t entry;
      asm("dp4a.u32.s32 %0, %1, %2, %3;"
          : "=r"(entry)
          : "r"(exponents), "r"(0xF8u << chunk * 8), "r"(entries));
      const auto [low, high] = load_shared<uint2>(entry);
      const uint32_t magnitudes = codes & 0x77777777;
      const uint32_t first = permute_bytes(low, high, magnitudes),
                     second = permute_bytes(low, high, magnitudes >> 16);
      return {select_bits(0x80808080, codes << 4, __byte_perm(first, second, 0x6420)),
              select_bits(0x80808080, codes, __byte_perm(first, second, 0x7531))};
    }
  };

  // In the skinny GEMM a step is one scale group, whose scale applies to FP32 sums with no factor.
  __device__ static uint32_t x_offset(uint32_t token, uint32_t chunk) {
    return token * 256 + (chunk ^ (token % 2 * 4)) * 16;
  }
  __device__ static uint32_t lane_x() { return x_offset(lane_id() / 4, lane_id() % 4); }
  __device__ static uint32_t lane_k() { return 0; }

  template <class T, int N, int Pitch, int Max>
  __device__ __forceinline__ static void multiply(float (&sum)[2][Max][4],
                                                  const WarpTile& warp_tile) {
    constexpr int kUnroll = Pitch == 64 || N > 2 ? 1 : 2;  // those are short of registers
#pragma unroll kUnroll
    for (int half = 0; half < 2; ++half) {
      const Words<4> codes[] = {load_words<Pitch>(warp_tile, 0, half),
                                load_words<Pitch>(warp_tile, 1, half)};
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        e2m1::Pairs a[4];
        float scales[4];
#pragma unroll
        for (int r = 0; r < 4; ++r) {  // row g + 8r
          a[r] = e2m1::dequantize_unscaled<T>(codes[r / 2][2 * odd + r % 2]);
          const uint32_t at =
              warp_tile.scales[r / 2] + r % 2 * warp_tile.scale_step + 2 * half + odd;
          scales[r] = scale<float>(load_shared<uint8_t>(at), 0);
        }
#pragma unroll
        for (int n = 0; n < N; ++n) {
          const e2m1::Pairs x = load_permuted_x((warp_tile.x ^ odd * 64) + half * 128, n);
#pragma unroll
          for (int tile = 0; tile < 2; ++tile) {
            float block[4] = {};
            mma_pairs<T>(block, a[2 * tile], a[2 * tile + 1], x);
#pragma unroll
            for (int i = 0; i < 4; ++i) sum[tile][n][i] += block[i] * scales[2 * tile + i / 2];
          }
        }
      }
    }
  }
};

// Spread codes are 2^-126 times their values. A scale of at most 1 can make up for that, which
// spares half of the multiplications. Checkpoints rarely have any other.
template <int Rows>
struct RaisedScales {
  __nv_bfloat162 two[Rows];

  template <class Word>
  __device__ __forceinline__ e2m1::Pairs dequantize(int r, Word codes, int chunk) const {
    return e2m1::dequantize(codes, chunk % 2 ? two[r].y : two[r].x);
  }
};

template <int Rows, class Use>
__device__ __forceinline__ void with_quickest(const GroupScales<__nv_bfloat16, Mxfp4, Rows>& scales,
                                              Use use) {
  RaisedScales<Rows> raised;
  uint32_t all = 0;
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    const auto two = bit_cast<uint32_t>(scales.two[r]);
    raised.two[r] = bit_cast<__nv_bfloat162>(times_bfloat(two, bfloat_power_of_two(126)));
    all |= two;
  }
  if (__any_sync(~0u, all & 0x40004000)) [[unlikely]]
    return use(scales);
  use(raised);
}

}  // namespace gmg
