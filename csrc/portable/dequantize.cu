// Expands quantised weights to 16 bits, a warp for each row.

#include "core/gradient.h"
#include "device/launch.cuh"
#include "device/run.cuh"
#include "formats/e2m1.cuh"

namespace gmg {
namespace {

constexpr int kWarps = 8;

// Up to `Count` bytes from any address.
template <int Count>
__device__ __forceinline__ Words<Count / 4> read_bytes(const uint8_t* from, int available) {
  if (available >= Count && reinterpret_cast<uintptr_t>(from) % Count == 0)
    return load<Words<Count / 4>>(from);
  Words<Count / 4> words{};
#pragma unroll
  for (int i = 0; i < Count; ++i) words[i / 4] |= (i < available ? from[i] : 0) << i % 4 * 8;
  return words;
}

template <class T>
__global__ void __launch_bounds__(32 * kWarps) dequantize(const __grid_constant__ Dequantize p) {
  const Weights& w = p.weights;
  const int expert = p.first + blockIdx.y, row = blockIdx.x * kWarps + threadIdx.x / 32;
  allow_next_kernel();
  wait_for_previous_kernel();
  if (row >= w.n || p.counts[expert] == 0) return;
  const uint8_t* from = w.data + expert * w.expert_stride + row * w.line_stride;
  T* to = static_cast<T*>(p.out.data) + (int64_t{blockIdx.y} * w.n + row) * p.out_stride;
  const float row_scale =
      w.row_scale ? w.row_scale[int64_t{expert} * w.row_scales + row / (w.n / w.row_scales)] : 1.f;
  const int64_t first_value = (int64_t{expert} * w.n + row) * w.k;
#pragma unroll 2
  for (int k = threadIdx.x % 32 * kRun; k < w.k; k += 32 * kRun) {
    float values[kRun], scale;
    if (w.format == WeightFormat::kFp8) {
      scale = w.scale ? *w.block_scale(expert, row, k) : 1.f;
      const auto bytes = read_bytes<8>(from + k, w.k - k);
#pragma unroll
      for (int i = 0; i < kRun; i += 2) {
        const __half2 two = e2m1::scales_to_half(bytes[i / 4] >> i % 4 * 8);
        values[i] = two.x, values[i + 1] = two.y;
      }
    } else {
      scale = w.format == WeightFormat::kNvfp4
                  ? float(e2m1::scale_at(w.scale[(first_value + k) / 16], 0))
                  : __uint_as_float(uint32_t{w.scale[(first_value + k) / 32]} << 23);
      const e2m1::Pairs pairs = e2m1::decode_unscaled<__half>(read_bytes<4>(from + k / 2, 4)[0]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto two = bit_cast<__half2>(pairs.pair[j]);
        values[j] = two.x, values[j + 4] = two.y;
      }
    }
#pragma unroll
    for (float& value : values) value = value * scale * row_scale;
    Run<T>::rounded(values).write(to + k, kRun);
  }
}

}  // namespace

void launch_dequantize(const Dequantize& p, const Stream& stream) {
  const Grid grid{.blocks = dim3(ceil_div(p.weights.n, kWarps), p.experts),
                  .threads = 32 * kWarps,
                  .early = true};
  with_16_bit_type(p.out.dtype, [&]<class T>() { launch<dequantize<T>>(stream, grid, p); });
}

}  // namespace gmg
