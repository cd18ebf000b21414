// Dequantising for a GEMM that sums over the weights' rows; see kernels/transposed_scales.h.
//
// A lane has four adjacent columns of two rows. Pair j of the result is column j of both rows, so
// all four pairs share one pair of scales. The scale and the product are each rounded to 16 bits.
#pragma once

#include "kernels/shared/formats/fp8.cuh"
#include "kernels/shared/formats/int4.cuh"

namespace gmg {

// Codes are divided by this and scales multiplied, which keeps FP16's scales as large as weights.
template <class T>
__host__ __device__ constexpr float transposed_unit(DType element) {
  if (element == DType::kInt32) return Int4::kFactor<T>;
  return !kIsHalf<T> ? 1.f : element == DType::kE4M3 ? 256.f : 4.f;
}

// A group's scale and offset, from its scale and its zero point.
template <class T>
__device__ __forceinline__ PairOf<T> transposed_group(DType element, float2 group) {
  return Int4::with_offset<T>(Int4::pair_of<T>(group.x * transposed_unit<T>(element), group.y));
}

// With 4 bits, `codes` is one word with a row in each half. Otherwise it has a word for each row.
template <class T, class Format, class Codes>
__device__ __forceinline__ e2m1::Pairs dequantize_transposed(Codes codes, uint32_t scales,
                                                             uint32_t offsets) {
  using Pair = PairOf<T>;
  constexpr DType kElement = Format::kSpec.element;
  constexpr float kUnit = transposed_unit<T>(kElement);
  e2m1::Pairs values;
  float factor = 1.f;
  if constexpr (kElement == DType::kInt32) {
    values = Int4::centered_pairs<T>(codes, bit_cast<Pair>(offsets));
  } else if constexpr (kElement == DType::kE4M3) {
    values = Fp8::dequantize<T>(codes), factor = 1 / kUnit;
  } else {
    values = e2m1::spread<T>(MultipliedWord{codes});
    factor = kIsHalf<T> ? e2m1::kHalfFactor / kUnit : 0x1p126f;
  }
#pragma unroll
  for (uint32_t& pair : values.pair) {
    Pair two = bit_cast<Pair>(pair);
    if (factor != 1.f) two = __hmul2(two, Int4::pair_of<T>(factor, factor));
    pair = bit_cast<uint32_t>(__hmul2(two, bit_cast<Pair>(scales)));
  }
  return values;
}

}  // namespace gmg
