// NVFP4 weights, dequantised exactly in registers from the checkpoint's own layout.
#pragma once

#include "kernels/shared/formats/fragment.cuh"

namespace gmg {

// With `Ragged`, rows may be an odd number of scale groups. They then start at any multiple of 8
// bytes, and their scales at any byte.
template <bool Ragged>
struct Nvfp4In : FormatOf<spec_number("NVFP4")>, LaneRuns {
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
    if constexpr (kIsHalf<T>) {
      return two_scales<T>(permute_bytes(low, high, selector));
    } else {
      // This keeps the work off the ALU, which the codes need. A scale's sign gives the zeros.
      return e2m1::spaced_scales_to_bfloat(
          permute_bytes(low, high, selector % 16 * 0x1111 + 0xA280));
    }
  }

  template <class Word, class T>
  __device__ __forceinline__ static e2m1::Pairs dequantize(Word codes, T scale) {
    return e2m1::dequantize(codes, scale);
  }

  template <class T, int N, int Pitch, int Max>
  __device__ __forceinline__ static void multiply(float (&sum)[2][Max][4],
                                                  const WarpTile& warp_tile) {
    // The first are short of registers, and ragged rows lie at multiples of 8 bytes.
    constexpr int kHeld = (Pitch == 64 && (Max > 3 || kIsHalf<T>)) || Ragged ? 2 : 4;
    PairOf<T> scales[4];
    multiply_runs<T, N, kHeld>(
        sum, warp_tile, Ragged ? warp_tile.weight_step : 8 * Pitch,
        [&](int r) {
          const uint32_t at = warp_tile.scales[r / 2] + r % 2 * warp_tile.scale_step;
          // The portable kernel, whose pitch is 64, takes any rows.
          scales[r] =
              two_scales<T>(Pitch == 128 && !Ragged
                                ? load_shared<uint16_t>(at)
                                : load_shared<uint8_t>(at) + (load_shared<uint8_t>(at + 1) << 8));
        },
        [&](int r, uint32_t codes, int step) {
          return e2m1::dequantize(codes, step < 2 ? scales[r].x : scales[r].y);
        });
  }
};

using Nvfp4 = Nvfp4In<false>;

}  // namespace gmg
