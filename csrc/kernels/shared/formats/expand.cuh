// Weights of any format in FP32, eight at a time, for kernels that learn the format at run time.
#pragma once

#include "common/weights.h"
#include "kernels/shared/device/vector.cuh"
#include "kernels/shared/formats/e2m1.cuh"

namespace gmg {

// One line of an expert's weights: a row or, where they are transposed, a column. 16-bit weights
// are of type T.
template <class T>
class WeightLine {
 public:
  __device__ __forceinline__ WeightLine(const Weights& w, int expert, int line)
      : w(w), expert(expert), line(line) {}

  // The values from `at` on, and zeros from `end` on. For quantised weights `at` is a multiple of
  // 8, and so is `end` unless the row ends there.
  __device__ __forceinline__ void read(int at, int end, float (&values)[kVector]) const {
    if (bits_of(w.format) == 16) {
      const auto run = Vector<T>::read(reinterpret_cast<const T*>(start) + at, end - at);
#pragma unroll
      for (int i = 0; i < kVector; ++i) values[i] = run[i];
      return;
    }
    float scale;
    if (w.format == WeightFormat::kFp8) {
      scale = w.scale ? *w.block_scale(expert, line, at) : 1.f;
      const auto bytes = read_bytes<8>(start + at, end - at);
#pragma unroll
      for (int i = 0; i < kVector; i += 2) {
        const __half2 two = e2m1::scales_to_half(bytes[i / 4], i % 4);
        values[i] = two.x, values[i + 1] = two.y;
      }
    } else {
      const int64_t index = (int64_t{expert} * w.n + line) * w.k + at;
      scale = w.format == WeightFormat::kNvfp4
                  ? float(e2m1::scale_at(w.scale[index / 16], 0))
                  : __uint_as_float(uint32_t{w.scale[index / 32]} << 23);
      const e2m1::Pairs pairs =
          e2m1::dequantize_unscaled<__half>(read_bytes<4>(start + at / 2, 4)[0]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto two = bit_cast<__half2>(pairs.pair[j]);
        values[j] = two.x, values[j + 4] = two.y;
      }
    }
#pragma unroll
    for (float& value : values) value = value * scale * row_scale;
  }

 private:
  // Up to `Count` bytes from any address.
  template <int Count>
  __device__ __forceinline__ static Words<Count / 4> read_bytes(const uint8_t* from,
                                                                int available) {
    if (available >= Count && reinterpret_cast<uintptr_t>(from) % Count == 0)
      return load<Words<Count / 4>>(from);
    Words<Count / 4> words{};
#pragma unroll
    for (int i = 0; i < Count; ++i) words[i / 4] |= (i < available ? from[i] : 0) << i % 4 * 8;
    return words;
  }

  const Weights& w;
  const int expert, line;
  const uint8_t* const start = w.data + expert * w.expert_stride + line * w.line_stride;
  const float row_scale =
      w.row_scale ? w.row_scale[int64_t{expert} * w.row_scales + line / (w.n / w.row_scales)] : 1.f;
};

}  // namespace gmg
