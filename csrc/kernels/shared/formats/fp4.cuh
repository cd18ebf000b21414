// NVFP4 and MXFP4 weights, dequantised exactly in registers from the checkpoint's own layout.
#pragma once

#include "kernels/shared/formats/e2m1.cuh"
#include "kernels/shared/formats/warp_tile.cuh"

namespace gmg {
namespace fp4 {

// Eight activations, K-permuted as the dequantised weights are.
__device__ __forceinline__ e2m1::Pairs k_permuted(const uint4& x) {
  return {{__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632),
           __byte_perm(x.y, x.w, 0x5410), __byte_perm(x.y, x.w, 0x7632)}};
}

__device__ __forceinline__ e2m1::Pairs load_x(uint32_t address, int token_tile) {
  return k_permuted(load_shared<uint4>(address + token_tile * 8 * 256));
}

template <class T>
__device__ __forceinline__ void mma_pairs(float (&sum)[4], const e2m1::Pairs& top,
                                          const e2m1::Pairs& bottom, const e2m1::Pairs& x) {
#pragma unroll
  for (int j = 0; j < 4; j += 2) {
    mma<T>(sum, top.pair[j], bottom.pair[j], top.pair[j + 1], bottom.pair[j + 1], x.pair[j],
           x.pair[j + 1]);
  }
}

}  // namespace fp4

// Lane c takes the c-th 32 values of its rows, so that it converts only two scales for each.
struct Nvfp4 {
  static constexpr WeightFormat kFormat = WeightFormat::kNvfp4;

  template <class T>
  static constexpr float dequant_factor() {
    return e2m1::kFactor<T>;
  }

  __device__ static uint32_t x_offset(uint32_t token, uint32_t chunk) {
    return token * 256 + (chunk ^ (chunk / 8 + token % 2 * 2)) * 16;
  }
  __device__ static uint32_t lane_x() { return x_offset(lane_id() / 4, lane_id() % 4 * 4); }
  __device__ static uint32_t lane_scales() { return 2 * (lane_id() % 4); }

  template <int Pitch>
  __device__ static uint32_t lane_weights() {
    return chunk_offset<Pitch>(lane_id() / 4, lane_id() % 4);
  }

  template <class T, int N, int Pitch, int Max>
  __device__ __forceinline__ static void multiply(float (&sum)[2][Max][4],
                                                  const WarpTile& warp_tile) {
    constexpr int kHeld =
        Pitch == 64 && (Max > 3 || kIsHalf<T>) ? 2 : 4;  // those are short of registers
    Words<kHeld> codes[4];
    const auto load_codes = [&](int r, int step) {
      codes[r] = load_shared<Words<kHeld>>(warp_tile.weights + r * 8 * Pitch + 4 * step);
    };
    std::conditional_t<kIsHalf<T>, __half2, __nv_bfloat162> scales[4];
#pragma unroll
    for (int r = 0; r < 4; ++r) {  // row g + 8r
      load_codes(r, 0);
      const uint32_t at = warp_tile.scales[r / 2] + r % 2 * warp_tile.scale_step;
      // With a pitch of 128 rows are aligned, so their scales start at even addresses.
      const uint32_t two = Pitch == 128
                               ? load_shared<uint16_t>(at)
                               : load_shared<uint8_t>(at) + (load_shared<uint8_t>(at + 1) << 8);
      if constexpr (kIsHalf<T>) {
        scales[r] = e2m1::scales_to_half(two);
      } else {
        scales[r] = e2m1::scales_to_bfloat(two);
      }
    }
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      e2m1::Pairs a[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        a[r] = e2m1::dequantize(codes[r][step % kHeld], step < 2 ? scales[r].x : scales[r].y);
        if (step + 1 == kHeld && kHeld < 4) load_codes(r, kHeld);
      }
#pragma unroll
      for (int n = 0; n < N; ++n) {
        const e2m1::Pairs x = fp4::load_x(warp_tile.x ^ 16 * step, n);
        fp4::mma_pairs<T>(sum[0][n], a[0], a[1], x);
        fp4::mma_pairs<T>(sum[1][n], a[2], a[3], x);
      }
    }
  }
};

// A step is one block of 32 values, and its scale applies to FP32 sums: no 16-bit type holds E8M0's
// range beside the dequantising's own factor. The scale byte 0, which is 2^-127, counts as zero.
struct Mxfp4 : MatrixLoads {
  static constexpr WeightFormat kFormat = WeightFormat::kMxfp4;

  template <class T>
  static constexpr float dequant_factor() {
    return 1.f;
  }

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
          scales[r] = __uint_as_float(uint32_t{load_shared<uint8_t>(at)} << 23);
        }
#pragma unroll
        for (int n = 0; n < N; ++n) {
          const e2m1::Pairs x = fp4::load_x((warp_tile.x ^ odd * 64) + half * 128, n);
#pragma unroll
          for (int tile = 0; tile < 2; ++tile) {
            float block[4] = {};
            fp4::mma_pairs<T>(block, a[2 * tile], a[2 * tile + 1], x);
#pragma unroll
            for (int i = 0; i < 4; ++i) sum[tile][n][i] += block[i] * scales[2 * tile + i / 2];
          }
        }
      }
    }
  }
};

}  // namespace gmg
