// NVFP4 weights, dequantised exactly in registers from the checkpoint's own layout.
#pragma once

#include "kernels/shared/formats/fragment.cuh"

namespace gmg {

// With `Ragged`, rows may be an odd number of scale groups. They then start at any multiple of 8
// bytes, and their scales at any byte.
template <bool Ragged>
struct Nvfp4In : FormatOf<spec_number("NVFP4")> {
  using RaggedForm = Nvfp4In<true>;
  static constexpr bool kRagged = Ragged;

  template <class T>
  static constexpr float kFactor = e2m1::kFactor<T>;

  template <class T>
  __device__ __forceinline__ static PairOf<T> two_scales(uint32_t bytes) {
    if constexpr (kIsHalf<T>) {
      return e2m1::scales_to_half(bytes);
    } else {
      return e2m1::scales_to_bfloat(bytes);
    }
  }

  template <class T>
  __device__ __forceinline__ static T scale(uint32_t bytes, int index) {
    const auto two = two_scales<std::conditional_t<sizeof(T) == 4, __half, T>>(bytes);
    return index ? two.y : two.x;
  }

  __device__ static uint32_t scale_selector(uint32_t offset) {
    return (offset + lane_id() % 4 / 2) * 0x11 + 0x20;
  }

  template <class T>
  __device__ __forceinline__ static PairOf<T> scale_pair(uint32_t low, uint32_t high,
                                                         uint32_t selector, int) {
    return two_scales<T>(permute_bytes(low, high, selector));
  }

  template <class T>
  __device__ __forceinline__ static e2m1::Pairs dequantize(uint32_t codes, T scale) {
    return e2m1::dequantize(codes, scale);
  }

  // Lane c takes the c-th 32 values of its rows, so that it converts only two scales for each.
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
    PairOf<T> scales[4];
#pragma unroll
    for (int r = 0; r < 4; ++r) {  // row g + 8r
      load_codes(r, 0);
      const uint32_t at = warp_tile.scales[r / 2] + r % 2 * warp_tile.scale_step;
      // The portable kernel, whose pitch is 64, takes any rows.
      const uint32_t two = Pitch == 128 && !Ragged
                               ? load_shared<uint16_t>(at)
                               : load_shared<uint8_t>(at) + (load_shared<uint8_t>(at + 1) << 8);
      scales[r] = two_scales<T>(two);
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
        const e2m1::Pairs x = load_permuted_x(warp_tile.x ^ 16 * step, n);
        mma_pairs<T>(sum[0][n], a[0], a[1], x);
        mma_pairs<T>(sum[1][n], a[2], a[3], x);
      }
    }
  }
};

using Nvfp4 = Nvfp4In<false>;

}  // namespace gmg
