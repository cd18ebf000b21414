// What all epilogues do to a sum, beside the activation: scale, bias, rounding and FP8's scale.
#pragma once

#include <cfloat>

#include "kernels/shared/device/elements.cuh"

namespace gmg {

// Of one weight row.
struct alignas(8) Affine {
  float scale, bias;

  __device__ float operator()(float sum, float row_weight) const {
    return fmaf(sum * scale, row_weight, bias);
  }
};

// The one rounding of a result, to FP16 or BF16.
template <int Pairs>
__device__ __forceinline__ void round_pairs(const float* values, uint32_t (&pairs)[Pairs],
                                            bool to_half) {
  if (to_half) {
#pragma unroll
    for (int i = 0; i < Pairs; ++i)
      pairs[i] = bit_cast<uint32_t>(__floats2half2_rn(values[2 * i], values[2 * i + 1]));
  } else {
#pragma unroll
    for (int i = 0; i < Pairs; ++i)
      pairs[i] = bit_cast<uint32_t>(__floats2bfloat162_rn(values[2 * i], values[2 * i + 1]));
  }
}

template <int Pairs>
__device__ __forceinline__ Words<Pairs> rounded(const float* values, bool to_half) {
  Words<Pairs> words;
  round_pairs(values, words.word, to_half);
  return words;
}

// The scale of values that become E4M3. It is never zero. An epilogue has no time for the `Exact`
// division, which gives the CPU's bits.
template <bool Exact>
__device__ __forceinline__ float fp8_scale(float largest) {
  return fmaxf(Exact ? __fdiv_rn(largest, 448.f) : largest * (1.f / 448.f), FLT_MIN);
}

}  // namespace gmg
