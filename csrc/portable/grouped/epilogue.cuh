// The sums pass through shared memory, 64 tokens at a time. A warp then takes whole rows: it scales
// them, applies the bias and the activation, rounds once and stores.
#pragma once

#include "portable/activation.cuh"
#include "portable/grouped/block.cuh"

namespace gmg::portable {

template <class Loop>
class Epilogue : Block {
  static constexpr int kRows = 64, kPitch = 4 * (kWeightRows + 4), kWarps = kThreads / 32;
  static_assert(kRows * kPitch <= kRingBytes);

 public:
  __device__ __forceinline__ explicit Epilogue(const Block& block) : Block(block) {
    const bool scaled = tile.k_end > tile.k_begin;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int n = source_in_w(column(i / 4) + i % 4);
      scale[i] = Loop::kGain;
      if (p.w_scale.data && scaled)
        scale[i] *= p.w_scale.data[tile.group * p.w_scale.group_stride + p.w_scale_run.divide(n)];
      bias[i] = tile.group < 0 ? 0.f : read_float_or(p.bias, int64_t{tile.group} * p.n + n, 0.f);
    }
    const int row = min(warp() + kWarps * int(lane_id()), tile.rows - 1);
    if (p.x_scale.data && scaled) x_scale = p.x_scale.data[tile.out_row + row];
    if (fusion.weight) weight = fusion.weight[tile.row + row];
  }

  __device__ __forceinline__ void write(const typename Loop::Sums& sum) const {
#pragma unroll 1
    for (int first = 0; first < tile.rows; first += kRows) {
      __syncthreads();
      first == 0 ? deposit<0>(sum) : deposit<1>(sum);
      __syncthreads();
#pragma unroll 2
      for (int row = first + warp(); row < min(tile.rows, first + kRows); row += kWarps) {
        if (row >= tile.head) write_row(row);
      }
    }
  }

 private:
  // A lane has two runs of four columns: gates and their ups, unless those alternate.
  __device__ int column(int run) const {
    return fusion.activation.interleaved ? 8 * lane_id() + 4 * run : 4 * lane_id() + 128 * run;
  }

  template <int Half>
  __device__ __forceinline__ void deposit(const typename Loop::Sums& sum) const {
    constexpr int kTiles = Loop::kTokenTiles / 2;
    const uint32_t own = ring + (Loop::first_token() + lane_id() % 4 * 2) * kPitch +
                         4 * (Loop::first_row() + lane_id() / 4);
#pragma unroll
    for (int m = 0; m < Loop::kRowTiles; ++m) {
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) {
        store_shared(own + (i / 4 * 8 + i % 2) * kPitch + 4 * (16 * m + i / 2 % 2 * 8),
                     sum[m][Half * kTiles + i / 4][i % 4]);
      }
    }
  }

  // The first `count` of four values.
  __device__ __forceinline__ static void store_run(const Array& to, int64_t index, int64_t step,
                                                   const float* v, int count) {
    const int size = to.dtype == DType::kFloat32 ? 4 : 2;
    uint8_t* address = static_cast<uint8_t*>(to.data) + index * size;
    if (count < 4 || step != 1 || (reinterpret_cast<uintptr_t>(address) & (4 * size - 1)) != 0) {
#pragma unroll 1
      for (int i = 0; i < min(count, 4); ++i)
        write_float(to, index + i * step, i == 0 ? v[0] : i == 1 ? v[1] : i == 2 ? v[2] : v[3]);
    } else if (size == 4) {
      store(address, float4{v[0], v[1], v[2], v[3]});
    } else if (to.dtype == DType::kFloat16) {
      store(address, uint2{bit_cast<uint32_t>(__floats2half2_rn(v[0], v[1])),
                           bit_cast<uint32_t>(__floats2half2_rn(v[2], v[3]))});
    } else {
      store(address, uint2{bit_cast<uint32_t>(__floats2bfloat162_rn(v[0], v[1])),
                           bit_cast<uint32_t>(__floats2bfloat162_rn(v[2], v[3]))});
    }
  }

  __device__ __forceinline__ void store_both(const Array& to, int64_t start, int64_t step,
                                             const float (&values)[8]) const {
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const int n = weight_row(column(run));
      store_run(to, start + n * step, step, values + 4 * run, weight_end(column(run)) - n);
    }
  }

  __device__ __forceinline__ void write_row(int row) const {
    const Activation& activation = fusion.activation;
    const float of_x = __shfl_sync(~0u, x_scale, row / kWarps),
                of_slot = __shfl_sync(~0u, weight, row / kWarps);
    const int64_t out_row = tile.out_row + row;
    float v[8];
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const auto four = load_shared<float4>(ring + row % kRows * kPitch + 4 * column(run));
      v[4 * run] = four.x, v[4 * run + 1] = four.y, v[4 * run + 2] = four.z,
            v[4 * run + 3] = four.w;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      v[i] = (sizeof(typename Loop::Element) == 1 ? v[i] * of_x : v[i]) * scale[i];
    if (fusion.preactivation) store_both({fusion.preactivation, fusion.dtype}, out_row * p.n, 1, v);
#pragma unroll
    for (int i = 0; i < 8; ++i) v[i] = fmaf(v[i], of_slot, bias[i]);

    if (activation.gated()) {
      float results[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        results[i] = gated(activation, activation.interleaved ? v[2 * i] : v[i],
                           activation.interleaved ? v[2 * i + 1] : v[4 + i]);
      }
      const int n = tile.n / 2 + 4 * lane_id();
      return store_run(p.out, out_row * p.out_row_stride + n, 1, results, p.n / 2 - n);
    }
    if (activation.kind == Activation::Kind::kRelu2) {
#pragma unroll
      for (float& value : v) value = relu2(value);
    }
    store_both(p.out, out_row * p.out_row_stride, p.out_n_stride, v);
  }

  float scale[8], bias[8];
  float x_scale = 1.f, weight = 1.f;  // lane i has those of the warp's i-th row
};

}  // namespace gmg::portable
