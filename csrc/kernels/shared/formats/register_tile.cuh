// Weights that go from global memory straight to registers, to be multiplied by one token.
//
// Lane 4g + c holds bytes 16c to 16c + 15 of each 64 in top row g and in bottom row g. A dot
// product does not care for the order of k, so those are mma's A as they are, and x is read to
// match. A register tile is a struct with:
//   load(from, left)               requests the register tile, of whose rows `left` bytes exist
//   stage_x<T>(to, chunk)          by whole warps: puts a 16-byte chunk into its x, at `to`
//   multiply<T>(x, zeros, groups)  the top row's product in even lanes, the bottom row's in odd
//   ones
#pragma once

#include "kernels/shared/device/global_load.cuh"
#include "kernels/shared/formats/fp8.cuh"
#include "kernels/shared/formats/int4.cuh"
#include "kernels/single_kernel.h"

namespace gmg {

// A lane's addresses in its top row, and how far on the same places are in its bottom row.
struct RegisterSource {
  const uint8_t *values, *scales;
  uint32_t bottom, scale_bottom;
  bool scaled;  // FP8 may have no block scales
  ScaleGroups groups;
};

struct RegisterValues {
  Words<4> values[2][2];  // [64 bytes][top, bottom]

  __device__ static bool exists(int half, int left) {
    return int(64 * half + lane_id() % 4 * 16) < left;
  }

  template <bool Ragged = false>
  __device__ __forceinline__ void load(const RegisterSource& from, int left) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint8_t* own = from.values + i / 2 * from.bottom + i % 2 * 64;
      values[i % 2][i / 2] =
          Ragged ? load_halves_once(own, left - int(i % 2 * 64 + lane_id() % 4 * 16))
                 : load_once(own, exists(i % 2, left));
    }
  }

  template <class T>
  __device__ __forceinline__ static void stage_x(uint32_t to, uint4 chunk) {
    store_shared(to, chunk);
  }
};

// The top rows lie within one block of scales, and so do the bottom ones.
struct Fp8RegisterTile : RegisterValues {
  using Format = Fp8;
  uint32_t scale;

  __device__ __forceinline__ void load(const RegisterSource& from, int left) {
    RegisterValues::load(from, left);
    scale = load_ahead<uint32_t>(from.scales + lane_id() % 2 * from.scale_bottom,
                                 from.scaled && left > 0, __float_as_uint(1.f));
  }

  template <class T>
  __device__ __forceinline__ float multiply(uint32_t x, uint32_t, const ScaleGroups&) const {
    float sum[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto b = load_shared<Words<4>>(x + lane_id() % 4 * 32 + i / 2 * 128 + i % 2 * 16);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const uint32_t top = values[i / 2][0][i % 2 * 2 + j],
                       bottom = values[i / 2][1][i % 2 * 2 + j];
        mma<T>(sum, Fp8::widen<T, 0>(top), Fp8::widen<T, 0>(bottom), Fp8::widen<T, 1>(top),
               Fp8::widen<T, 1>(bottom), b[2 * j], b[2 * j + 1]);
      }
    }
    return (lane_id() % 2 ? sum[2] : sum[0]) * __uint_as_float(scale);
  }
};

// With 4 bits. One token leaves seven of mma's columns free. Column 2c has x only where lane c has
// its weights, and zeros elsewhere, so each lane gets the sums of its own groups and scales those
// in FP32. The codes then need no multiplication.
struct FourBitValues : RegisterValues {
  __device__ static uint32_t own_x(uint32_t x, uint32_t zeros) {
    const uint32_t c = lane_id() % 4;
    return lane_id() / 4 == 2 * c ? x + 64 * c : zeros + 64;
  }

  __device__ __forceinline__ static float row_total(float top, float bottom) {
    const bool odd = lane_id() % 2;
    const float total = (odd ? bottom : top) + __shfl_xor_sync(~0u, odd ? top : bottom, 1);
    return total + __shfl_xor_sync(~0u, total, 2);
  }
};

// In BF16 the codes are 2^-126 times their values, which a power of two on x makes up for.
template <WeightFormat F>
struct Fp4RegisterTile : FourBitValues {
  using Format = F;
  template <class Other>
  using For = Fp4RegisterTile<Other>;
  static constexpr int kLaneScale = 32 / F::kGroupK;
  uint32_t scales[2][2], second_scales[2][2];  // the second only where they come byte by byte

  __device__ __forceinline__ void load_ragged_scales(const RegisterSource& from, int left) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int bytes = left - int(i % 2 * 64 + lane_id() % 4 * 16);
      const uint8_t* own = from.scales + i / 2 * from.scale_bottom + i % 2 * 4 * kLaneScale;
      scales[i % 2][i / 2] = load_ahead<uint8_t>(own, bytes > 0);
      second_scales[i % 2][i / 2] = load_ahead<uint8_t>(own + 1, bytes > 8);
    }
  }

  __device__ __forceinline__ float scale_of(int half, int row, int block) const {
    if constexpr (F::kRagged)
      return F::template scale<float>((block ? second_scales : scales)[half][row], 0);
    return F::template scale<float>(scales[half][row], block);
  }

  __device__ __forceinline__ void load(const RegisterSource& from, int left) {
    RegisterValues::load<F::kRagged>(from, left);
    if constexpr (F::kRagged) {
      load_ragged_scales(from, left);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scales[i % 2][i / 2] = load_ahead<std::conditional_t<kLaneScale == 2, uint16_t, uint8_t>>(
            from.scales + i / 2 * from.scale_bottom + i % 2 * 4 * kLaneScale, exists(i % 2, left));
      }
    }
  }

  // A warp's chunks are one register tile's.
  template <class T>
  __device__ __forceinline__ static void stage_x(uint32_t to, uint4 chunk) {
    e2m1::Pairs x = k_permuted(chunk);
    float factor = e2m1::kHalfFactor;
    if constexpr (!kIsHalf<T>) {
      // The largest shift up to 126 that overflows nothing.
      uint32_t largest = 0;
#pragma unroll
      for (uint32_t pair : x.pair) largest = __vmaxu2(largest, pair & 0x7F807F80);
      const int shift = min(
          max(254 - int(__reduce_max_sync(~0u, max(largest >> 23, largest >> 7 & 0xFF))), 0), 126);
#pragma unroll
      for (uint32_t& pair : x.pair) pair = times_bfloat(pair, bfloat_power_of_two(shift));
      factor = __int_as_float((127 + 126 - shift) << 23);
    }
    store_shared(to, bit_cast<uint4>(x));
    if (lane_id() == 0) store_shared(to + 512, factor);
  }

  template <class T>
  __device__ __forceinline__ float multiply(uint32_t x, uint32_t zeros, const ScaleGroups&) const {
    const uint32_t own = own_x(x, zeros);
    const float factor = load_shared<float>(x + 512);
    float top = 0.f, bottom = 0.f;
#pragma unroll
    for (int i = 0; i < 2 * kLaneScale; ++i) {
      const int half = i / kLaneScale, block = i % kLaneScale;
      float sum[4] = {};
#pragma unroll
      for (int step = 2 * block; step < 2 * block + 4 / kLaneScale; ++step) {
        mma_pairs<T>(sum, e2m1::spread<T>(values[half][0][step]),
                     e2m1::spread<T>(values[half][1][step]),
                     bit_cast<e2m1::Pairs>(load_shared<uint4>(own + 256 * half + 16 * step)));
      }
      // E8M0's range leaves no room to apply the factor afterwards.
      if constexpr (F::kWideScales) sum[0] *= factor, sum[2] *= factor;
      top += sum[0] * scale_of(half, 0, block), bottom += sum[2] * scale_of(half, 1, block);
    }
    return row_total(top, bottom) * (F::kWideScales ? 1.f : factor);
  }
};

template <WeightFormat F>
struct Int4RegisterTile : FourBitValues {
  using Format = F;
  template <class Other>
  using For = Int4RegisterTile<Other>;
  Int4::Requested stored[2][2];

  __device__ __forceinline__ void load(const RegisterSource& from, int left) {
    RegisterValues::load<F::kRagged>(from, left);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      stored[i % 2][i / 2] = Int4::request(
          from.groups, from.scales + i / 2 * from.scale_bottom + from.groups.byte(i % 2 * 128),
          exists(i % 2, left));
    }
  }

  template <class T>
  __device__ __forceinline__ static void stage_x(uint32_t to, uint4 chunk) {
    store_shared(to, bit_cast<uint4>(k_permuted(chunk)));
  }

  template <class T>
  __device__ __forceinline__ float multiply(uint32_t x, uint32_t zeros,
                                            const ScaleGroups& groups) const {
    const uint32_t own = own_x(x, zeros);
    float top = 0.f, bottom = 0.f;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 first = Int4::values_of(groups, stored[half][0]),
                   second = Int4::values_of(groups, stored[half][1]);
      const auto offset = [](float2 of) {
        return Int4::with_offset<T>(Int4::pair_of<T>(0.f, of.y)).y;
      };
      float sum[4] = {};
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        mma_pairs<T>(sum, Int4::centered(values[half][0][step], offset(first)),
                     Int4::centered(values[half][1][step], offset(second)),
                     bit_cast<e2m1::Pairs>(load_shared<uint4>(own + 256 * half + 16 * step)));
      }
      top += sum[0] * first.x, bottom += sum[2] * second.x;
    }
    return row_total(top, bottom) * Int4::kFactor<T>;
  }
};

}  // namespace gmg
