// Takes eight columns of a row back through plain SwiGLU; see SiluGradient in kernels/gemm.h.
#pragma once

#include "kernels/shared/device/vector.cuh"
#include "kernels/shared/epilogue/activation.cuh"
#include "kernels/shared/epilogue/arithmetic.cuh"

namespace gmg {

template <class T>
struct SiluBackward {
  Words<4> for_gate, for_up, h;  // each times the routing weight
  float dot = 0.f;               // of dh and h, without it

  __device__ __forceinline__ SiluBackward(const Vector<T>& dh, const Vector<T>& gates,
                                          const Vector<T>& ups, float weight) {
    float values[3][kVector];
#pragma unroll
    for (int j = 0; j < kVector; ++j) {
      const SigmoidSilu silu(gates[j]);
      const float value = silu.value * ups[j], given = dh[j] * weight;
      values[0][j] = given * ups[j] * silu.slope, values[1][j] = given * silu.value;
      values[2][j] = value * weight, dot = fmaf(dh[j], value, dot);
    }
    for_gate = rounded<4>(values[0], kIsHalf<T>), for_up = rounded<4>(values[1], kIsHalf<T>);
    h = rounded<4>(values[2], kIsHalf<T>);
  }
};

}  // namespace gmg
