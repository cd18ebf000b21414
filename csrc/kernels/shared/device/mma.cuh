// The warp-wide tensor-core product of sm_80 and later, on CuTe's atoms.
//
// With g = lane / 4 and c = lane % 4, a lane holds:
//   A (16 x 16): a0 row g and a1 row g + 8, at k = 2c, 2c + 1; a2 and a3 likewise at k + 8
//   B (16 x 8):  column g; b0 at k = 2c, 2c + 1 and b1 at k + 8
//   sum (16 x 8): columns 2c, 2c + 1 of row g, then of row g + 8
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cute/arch/mma_sm80.hpp>
#include <type_traits>

namespace gmg {

template <class T>
__device__ __forceinline__ void mma(float (&sum)[4], uint32_t a0, uint32_t a1, uint32_t a2,
                                    uint32_t a3, uint32_t b0, uint32_t b1) {
  using Atom = std::conditional_t<std::is_same_v<T, __half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                  cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  Atom::fma(sum[0], sum[1], sum[2], sum[3], a0, a1, a2, a3, b0, b1, sum[0], sum[1], sum[2], sum[3]);
}

}  // namespace gmg
