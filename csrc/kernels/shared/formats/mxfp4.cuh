// MXFP4 weights, dequantised exactly in registers from the checkpoint's own layout. The scale byte
// 0, which is 2^-127, counts as zero.
#pragma once

#include "kernels/shared/formats/fragment.cuh"

namespace gmg {

struct Mxfp4 : FormatOf<spec_number("MXFP4")>, MatrixLoads {
  template <class T>
  __device__ __forceinline__ static T scale(uint32_t byte, int) {
    static_assert(!kIsHalf<T>, "FP16 lacks the range of E8M0");
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(byte << 23);
    } else {
      return __ushort_as_bfloat16(byte << 7);
    }
  }

  __device__ static uint32_t scale_selector(uint32_t offset) { return offset * 0x1111 + 0x1100; }

  template <class T>
  __device__ __forceinline__ static __nv_bfloat162 scale_pair(uint32_t low, uint32_t high,
                                                              uint32_t selector, int pair) {
    return bit_cast<__nv_bfloat162>(permute_bytes(low, high, selector + 0x2222 * (pair % 2)) << 7 &
                                    0x7F807F80);
  }

  __device__ __forceinline__ static e2m1::Pairs dequantize(uint32_t codes, __nv_bfloat16 scale) {
    e2m1::Pairs values = e2m1::dequantize_unscaled<__nv_bfloat16>(codes);
#pragma unroll
    for (uint32_t& pair : values.pair) pair = times_bfloat(pair, scale);
    return values;
  }

  // A step is one scale group, and its scale applies to FP32 sums.
  __device__ static uint32_t x_offset(uint32_t token, uint32_t chunk) {
    return token * 256 + (chunk ^ (token % 2 * 4)) * 16;
  }
  __device__ static uint32_t lane_x() { return x_offset(lane_id() / 4, lane_id() % 4); }
  __device__ static uint32_t lane_scales() { return 0; }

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

}  // namespace gmg
