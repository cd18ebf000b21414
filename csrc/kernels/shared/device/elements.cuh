// Floating-point element types: from a run-time dtype to a C++ type, and vector loads as FP32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/tensor.h"
#include "kernels/shared/device/bits.cuh"

namespace gmg {

// Calls `function.template operator()<T>()` for a dtype that is BF16, FP16 or FP32.
template <class Function>
void with_float_type(DType dtype, Function function) {
  if (dtype == DType::kBFloat16) return function.template operator()<__nv_bfloat16>();
  if (dtype == DType::kFloat16) return function.template operator()<__half>();
  function.template operator()<float>();
}

template <class T>
inline constexpr bool kIsHalf = std::is_same_v<T, __half>;
template <class T>
inline constexpr DType kDTypeOf = sizeof(T) == 1 ? DType::kE4M3
                                  : kIsHalf<T>   ? DType::kFloat16
                                                 : DType::kBFloat16;
template <class T>
using PairOf = std::conditional_t<kIsHalf<T>, __half2, __nv_bfloat162>;

// As with_float_type, for BF16 or FP16.
template <class Function>
void with_16_bit_type(DType dtype, Function function) {
  if (dtype == DType::kBFloat16) return function.template operator()<__nv_bfloat16>();
  function.template operator()<__half>();
}

// From an address that is a multiple of 16.
template <class T, int Count>
__device__ __forceinline__ void load_floats(const T* source, float (&values)[Count]) {
  constexpr int kVector = 16 / sizeof(T);
  struct Vector {
    T element[kVector];
  };
#pragma unroll
  for (int first = 0; first < Count; first += kVector) {
    const auto vector = bit_cast<Vector>(load<uint4>(source + first));
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[first + i] = static_cast<float>(vector.element[i]);
  }
}

}  // namespace gmg
