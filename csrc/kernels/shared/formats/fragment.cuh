// Quantised weights as the tensor cores' A, dequantised exactly in registers from the checkpoint's
// own layout.
//
// Of each chunk of 32 values in a row, lane c takes the c-th eight and dequantises them to four
// pairs (j, j + 4). Putting those in the order of k would take half as many instructions again. So
// x is "K-permuted" instead: its j-th chunk of 16 bytes holds pair j of each of the four lanes.
#pragma once

#include "kernels/shared/formats/fp8.cuh"

namespace gmg {

// Chunk j of a K-permuted chunk, where word(c, i) is word i of chunk c in the order of k.
template <class Word>
__device__ __forceinline__ Words<4> k_permuted_chunk(int j, Word word) {
  Words<4> chunk;
#pragma unroll
  for (int c = 0; c < 4; ++c)
    chunk[c] = __byte_perm(word(c, j / 2), word(c, j / 2 + 2), j % 2 ? 0x7632 : 0x5410);
  return chunk;
}

// What dequantised values must be multiplied by.
template <class T, WeightFormat Format>
inline constexpr float kFragmentFactor = Format == WeightFormat::kNvfp4 ? e2m1::kFactor<T> : 1.f;

// Eight codes times their scale, as `Fp4Scales` has it.
template <WeightFormat Format, class T>
__device__ __forceinline__ e2m1::Pairs dequantize_fp4(uint32_t codes, T scale) {
  if constexpr (Format == WeightFormat::kNvfp4) {
    return e2m1::dequantize(codes, scale);
  } else {
    e2m1::Pairs values = e2m1::dequantize_unscaled<T>(codes);
#pragma unroll
    for (uint32_t& pair : values.pair) pair = times_bfloat(pair, scale);
    return values;
  }
}

// One lane's scales for two chunks of a row of FP4, ready to multiply by.
template <class T, WeightFormat Format>
struct Fp4Scales {
  static constexpr bool kNvfp4 = Format == WeightFormat::kNvfp4;
  static_assert(kNvfp4 || !kIsHalf<T>, "FP16 lacks the range of E8M0");
  using Two = std::conditional_t<kIsHalf<T>, __half2, __nv_bfloat162>;
  Two two;

  // Picks them, for a row whose scales start `offset` bytes into a word.
  __device__ static uint32_t selector(uint32_t offset) {
    const uint32_t first = offset + (kNvfp4 ? lane_id() % 4 / 2 : 0);
    return kNvfp4 ? first * 0x11 + 0x20 : first * 0x1111 + 0x1100;
  }

  // Those of the stage's `pair`-th two chunks. Unless `aligned`, they may reach into the next word.
  __device__ __forceinline__ void read(uint32_t address, int pair, uint32_t selector,
                                       bool aligned) {
    address += 4 * (kNvfp4 ? pair : pair / 2);
    const uint32_t low = load_shared<uint32_t>(address),
                   high = aligned ? 0 : load_shared<uint32_t>(address + 4);
    if constexpr (!kNvfp4) {
      two =
          bit_cast<Two>(permute_bytes(low, high, selector + 0x2222 * (pair % 2)) << 7 & 0x7F807F80);
    } else if constexpr (kIsHalf<T>) {
      two = e2m1::scales_to_half(permute_bytes(low, high, selector));
    } else {
      two = e2m1::scales_to_bfloat(permute_bytes(low, high, selector));
    }
  }

  // The lane's eight values of the stage's `chunk`-th 32.
  __device__ __forceinline__ e2m1::Pairs dequantize(uint32_t codes, int chunk) const {
    return dequantize_fp4<Format>(codes, chunk % 2 ? two.y : two.x);
  }
};

template <class T>
__device__ __forceinline__ e2m1::Pairs dequantize_fp8(uint2 bytes) {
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

}  // namespace gmg
