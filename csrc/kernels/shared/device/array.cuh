// Reading and writing an Array.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/array.h"
#include "kernels/live_rows.h"

namespace gmg {

// For BF16, FP16 and FP32.
__device__ __forceinline__ float read_float(const Array& array, int64_t index) {
  if (array.dtype == DType::kFloat32) return static_cast<const float*>(array.data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(array.data)[index];
  return array.dtype == DType::kFloat16 ? __half2float(__ushort_as_half(bits))
                                        : __uint_as_float(uint32_t{bits} << 16);
}

__device__ __forceinline__ float read_float_or(const Array& array, int64_t index, float absent) {
  return array.data ? read_float(array, index) : absent;
}

__device__ __forceinline__ void write_float(const Array& array, int64_t index, float value) {
  if (array.dtype == DType::kFloat32) {
    static_cast<float*>(array.data)[index] = value;
  } else {
    static_cast<uint16_t*>(array.data)[index] =
        array.dtype == DType::kFloat16 ? __half_as_ushort(__float2half_rn(value))
                                       : __bfloat16_as_ushort(__float2bfloat16_rn(value));
  }
}

// Calls `function` with a typed pointer to an array that is of type T or FP32.
template <class T, class Function>
__device__ __forceinline__ void with_element_type(const Array& array, Function function) {
  if (array.dtype == DType::kFloat32) return function(static_cast<float*>(array.data));
  function(static_cast<T*>(array.data));
}

// For every integer dtype. A uint64 past int64's range reads as the largest int64.
__device__ __forceinline__ int64_t read_integer(const Array& array, int64_t index) {
  const auto at = [&]<class T>(T) -> int64_t { return static_cast<const T*>(array.data)[index]; };
  if (array.dtype == DType::kInt32) return at(int32_t{});
  if (array.dtype == DType::kInt64) return at(int64_t{});
  if (array.dtype == DType::kInt16) return at(int16_t{});
  if (array.dtype == DType::kInt8) return at(int8_t{});
  if (array.dtype == DType::kUInt8) return at(uint8_t{});
  if (array.dtype == DType::kUInt16) return at(uint16_t{});
  if (array.dtype == DType::kUInt32) return at(uint32_t{});
  return min(static_cast<uint64_t>(at(int64_t{})), uint64_t{INT64_MAX});
}

// How many of the `rows` of the block's group count.
__device__ __forceinline__ int live_rows(const LiveRows& live, int rows) {
  if (!live.counts.data) return rows;
  return min(max(read_integer(live.counts, blockIdx.y), int64_t{0}), int64_t{rows});
}

}  // namespace gmg
