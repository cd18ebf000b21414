// Weights of any format in FP32, eight at a time, for kernels that read the QuantSpec at run time.
#pragma once

#include "common/operand.h"
#include "kernels/shared/device/vector.cuh"
#include "kernels/shared/formats/int4.cuh"

namespace gmg {

// One line of an expert's weights: a row or, where they are transposed, a column. 16-bit weights
// are of type T.
template <class T>
class WeightLine {
 public:
  __device__ __forceinline__ WeightLine(const Operand& w, int expert, int line)
      : w(w), expert(expert), line(line) {}

  // The values from `at` on, and zeros from `end` on. For quantised weights `at` is a multiple of
  // 8, and so is `end` unless the row ends there.
  __device__ __forceinline__ void read(int at, int end, float (&values)[kVector]) const {
    if (w.spec.bits == 16) {
      const auto run = Vector<T>::read(reinterpret_cast<const T*>(start) + at, end - at);
#pragma unroll
      for (int i = 0; i < kVector; ++i) values[i] = run[i];
      return;
    }
    const float2 group = stored_group(at);
    if (w.spec.element == DType::kE4M3) {
      const auto bytes = read_bytes<8>(start + at, end - at);
#pragma unroll
      for (int i = 0; i < kVector; i += 2) {
        const __half2 two = e2m1::scales_to_half(bytes[i / 4], i % 4);
        values[i] = two.x, values[i + 1] = two.y;
      }
    } else if (w.spec.element == DType::kInt32) {
      const uint32_t codes = load<uint32_t>(start + at / 2);
#pragma unroll
      for (int i = 0; i < kVector; ++i) values[i] = float(codes >> 4 * i & 15) - (8.f + group.y);
    } else {
      const e2m1::Pairs pairs =
          e2m1::dequantize_unscaled<__half>(read_bytes<4>(start + at / 2, 4)[0]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto two = bit_cast<__half2>(pairs.pair[j]);
        values[j] = two.x, values[j + 4] = two.y;
      }
    }
#pragma unroll
    for (float& value : values) value = value * group.x * row_scale;
  }

  // The whole scale of a quantised value, and its zero point.
  __device__ __forceinline__ float2 group_at(int at) const {
    const float2 group = stored_group(at);
    return {group.x * row_scale, group.y};
  }

  // Those of eight groups from value `at` on, where scales are bytes. Zeros follow the row's.
  __device__ __forceinline__ void read_byte_scales(int at, float (&scales)[kVector]) const {
    const auto bytes =
        read_bytes<8>(scale_of(at), w.scale_groups.row_bytes - w.scale_groups.byte(at));
#pragma unroll
    for (int i = 0; i < kVector; ++i) scales[i] = byte_scale(bytes[i / 4], i % 4) * row_scale;
  }

 private:
  __device__ __forceinline__ float2 stored_group(int at) const {
    if (w.spec.element == DType::kE4M3) return {w.scale ? *w.block_scale(expert, line, at) : 1.f};
    if (w.spec.element == DType::kInt32)
      return Int4::values_of(w.scale_groups, Int4::request(w.scale_groups, scale_of(at), true));
    return {byte_scale(*scale_of(at), 0)};
  }

  __device__ __forceinline__ float byte_scale(uint32_t word, int index) const {
    return w.spec.scale == DType::kE4M3 ? float(e2m1::scale_at(word, index))
                                        : __uint_as_float((word >> 8 * index & 0xFF) << 23);
  }

  __device__ const uint8_t* scale_of(int at) const {
    return w.scale + (int64_t{expert} * w.rows + line) * w.scale_groups.row_bytes +
           w.scale_groups.byte(at);
  }

  const Operand& w;
  const int expert, line;
  const uint8_t* const start = w.data + expert * w.group_stride + line * w.line_stride();
  const float row_scale = w.row_scale ? *w.scale_of_row(expert, line) : 1.f;
};

}  // namespace gmg
