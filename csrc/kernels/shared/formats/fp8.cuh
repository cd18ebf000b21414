// E4M3 weights, widened exactly to the activations' type. Block scales apply to FP32 sums.
#pragma once

#include "kernels/shared/formats/e2m1.cuh"
#include "kernels/shared/formats/warp_tile.cuh"

namespace gmg {

// Two values of E4M3, from FP16 to BF16. There is no such conversion, but FP32's top half is exact.
__device__ __forceinline__ uint32_t to_bfloat_pair(__half low, __half high) {
  return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
}

// Lets a row's sums stay in the tensor cores' registers through all of its blocks: they are held in
// units of the current block's scale. A scale counts as at least 2^-48 of the row's largest so far,
// so that the sums cannot overflow.
struct RunningScale {
  float unit = 0.f, least = 0.f;

  // Returns what to multiply the sums by before this block's products are added.
  __device__ __forceinline__ float move_to(float scale) {
    const float before = unit;
    least = fmaxf(least, fabsf(scale) * 0x1p-48f);
    unit = fabsf(scale) < least ? least : scale;
    return unit == 0.f ? 0.f : __fdividef(before, unit);
  }
};

struct Fp8 : FormatOf<spec_number("FP8")>, MatrixLoads {
  __device__ static uint32_t x_offset(uint32_t token, uint32_t chunk) {
    return token * 128 + (chunk ^ (token % 4 * 2)) * 16;
  }

  __device__ static uint32_t lane_x() {
    return x_offset(lane_id() / 4, lane_id() % 4 / 2) + lane_id() % 2 * 8;
  }

  // Values 2 * Pair and 2 * Pair + 1 of a word.
  template <class T, int Pair>
  __device__ __forceinline__ static uint32_t widen(uint32_t word) {
    const __half2 two = e2m1::scales_to_half(word, Pair);
    if constexpr (kIsHalf<T>) return bit_cast<uint32_t>(two);
#if __CUDA_ARCH__ >= 890
    return to_bfloat_pair(two.x, two.y);
#else
    // A byte with its sign spread, shifted, is its value * 2^-120. That makes 480 of NaN.
    const uint32_t pair = times_bfloat(
        permute_bytes(word, 0, Pair ? 0xB3A2 : 0x9180) << 4 & 0x87F087F0, bfloat_power_of_two(120));
    return pair | __hge2_mask(__habs2(bit_cast<__half2>(pair)), bit_cast<__half2>(0x43F043F0u));
#endif
  }

  // Eight values, K-permuted.
  template <class T>
  __device__ __forceinline__ static e2m1::Pairs dequantize(uint2 bytes) {
    e2m1::Pairs values;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      values.pair[j] = kIsHalf<T>
                           ? bit_cast<uint32_t>(e2m1::scales_to_half(
                                 __byte_perm(bytes.x, bytes.y, j < 2 ? 0x5140 : 0x7362), j % 2))
                           : to_bfloat_pair(e2m1::scale_at(bytes.x, j), e2m1::scale_at(bytes.y, j));
    }
    return values;
  }

  template <class T, int N, int Pitch, int Max>
  __device__ __forceinline__ static void multiply(float (&sum)[2][Max][4],
                                                  const WarpTile& warp_tile) {
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      float block[N][4] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Words<4> w = load_words<Pitch>(warp_tile, tile, half);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint32_t top = w[2 * i], bottom = w[2 * i + 1];
          const uint32_t a[] = {widen<T, 0>(top), widen<T, 0>(bottom), widen<T, 1>(top),
                                widen<T, 1>(bottom)};
#pragma unroll
          for (int n = 0; n < N; ++n) {
            const auto b = load_shared<uint2>((warp_tile.x ^ 32 * (2 * half + i)) + n * 8 * 128);
            mma<T>(block[n], a[0], a[1], a[2], a[3], b.x, b.y);
          }
        }
      }
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float scale =
            warp_tile.scaled ? load_shared<float>(warp_tile.scales[tile] + r * warp_tile.scale_step)
                             : 1.f;
#pragma unroll
        for (int i = 0; i < 2 * N; ++i)
          sum[tile][i / 2][2 * r + i % 2] += block[i / 2][2 * r + i % 2] * scale;
      }
    }
  }
};

}  // namespace gmg
