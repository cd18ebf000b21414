// The sums pass through shared memory, 64 tokens at a time. A warp then takes whole rows: it scales
// them, applies the bias and the activation, rounds once and stores.
#pragma once

#include "kernels/portable/gemm/block.cuh"
#include "kernels/shared/epilogue/activation.cuh"
#include "kernels/shared/epilogue/arithmetic.cuh"

namespace gmg::portable {

template <class Loop>
class Epilogue : Block {
  static constexpr int kRows = 64, kPitch = 4 * (kWeightRows + 4), kWarps = kThreads / 32;
  using Out = std::conditional_t<kIsHalf<typename Loop::Element>, __half, __nv_bfloat16>;
  static constexpr bool kMayAccumulate = Loop::Format::kBits == 16;
  static_assert(kRows * kPitch <= kPipelineBytes);

 public:
  __device__ __forceinline__ explicit Epilogue(const Block& block) : Block(block) {
    const bool scaled = tile.k_end > tile.k_begin;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int n = source_in_w(column(i / 4) + i % 4);
      scale[i] = Loop::Format::template kFactor<typename Loop::Element>;
      if (p.w.row_scale && scaled)
        scale[i] *=
            p.w.row_scale[int64_t{tile.group} * p.w.row_scales + p.w.rows_per_scale.divide(n)];
      bias[i] =
          tile.group < 0 ? 0.f : read_float_or(p.epilogue.bias, int64_t{tile.group} * p.n + n, 0.f);
    }
    const int row = min(warp() + kWarps * int(lane_id()), tile.rows - 1);
    if (p.x.row_scale && scaled) x_scale = p.x.row_scale[tile.out_row + row];
    if (epilogue.row_weight) weight = epilogue.row_weight[tile.row + row];
  }

  // All warps must be done with the pipeline.
  __device__ __forceinline__ void write(const typename Loop::Accumulators& sum) const {
    const Activation& activation = epilogue.activation;
    const bool plain = p.out.dtype == kDTypeOf<Out> && p.out_n_stride == 1 &&
                       !epilogue.preactivation && !(kMayAccumulate && epilogue.accumulates) &&
                       (activation.is_none() || activation.is_common()) &&
                       (reinterpret_cast<uintptr_t>(p.out.data) / 2 | p.out_row_stride |
                        p.n >> activation.gated()) %
                               4 ==
                           0;
#pragma unroll
    for (int first = 0; first < kTokens; first += kRows) {
      if (first >= tile.rows) break;
      if (first > 0) __syncthreads();
      first == 0 ? deposit<0>(sum) : deposit<1>(sum);
      __syncthreads();
      if (plain) {
        epilogue.activation.gated() ? write_plain<true>(first) : write_plain<false>(first);
        continue;
      }
#pragma unroll 1
      for (int row = first + warp(); row < min(tile.rows, first + kRows); row += kWarps) {
        if (row >= tile.head) write_row(row);
      }
    }
  }

 private:
  // A lane has two vectors of four columns: gates and their ups, unless those alternate.
  __device__ int column(int half) const {
    return epilogue.activation.interleaved ? 8 * lane_id() + 4 * half : 4 * lane_id() + 128 * half;
  }

  template <int Half>
  __device__ __forceinline__ void deposit(const typename Loop::Accumulators& sum) const {
    constexpr int kTiles = Loop::kTokenTiles / 2;
    const uint32_t own = pipeline + (Loop::first_token() + lane_id() % 4 * 2) * kPitch +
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
  __device__ __forceinline__ static void store_vector(const Array& to, int64_t index, int64_t step,
                                                      const float* v, int count) {
    const int size = to.dtype == DType::kFloat32 ? 4 : 2;
    uint8_t* address = static_cast<uint8_t*>(to.data) + index * size;
    if (count < 4 || step != 1 || (reinterpret_cast<uintptr_t>(address) & (4 * size - 1)) != 0) {
#pragma unroll 1
      for (int i = 0; i < min(count, 4); ++i)
        write_float(to, index + i * step, i == 0 ? v[0] : i == 1 ? v[1] : i == 2 ? v[2] : v[3]);
    } else if (size == 4) {
      store(address, float4{v[0], v[1], v[2], v[3]});
    } else {
      store(address, rounded<2>(v, to.dtype == DType::kFloat16));
    }
  }

  __device__ __forceinline__ void store_both(const Array& to, int64_t start, int64_t step,
                                             const float (&values)[8]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int n = weight_row(column(half));
      store_vector(to, start + n * step, step, values + 4 * half, weight_end(column(half)) - n);
    }
  }

  __device__ __forceinline__ void read_scaled(int row, float (&v)[8]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto four = load_shared<Words<4>>(pipeline + row % kRows * kPitch + 4 * column(half));
#pragma unroll
      for (int i = 0; i < 4; ++i) v[4 * half + i] = __uint_as_float(four[i]);
    }
    const float of_x =
        sizeof(typename Loop::Element) == 1 ? __shfl_sync(~0u, x_scale, row / kWarps) : 1.f;
#pragma unroll
    for (int i = 0; i < 8; ++i) v[i] = __fmul_rn(v[i] * of_x, scale[i]);
  }

  __device__ __forceinline__ void weigh_and_add_bias(int row, float (&v)[8]) const {
    const float of_slot = __shfl_sync(~0u, weight, row / kWarps);
#pragma unroll
    for (int i = 0; i < 8; ++i) v[i] = fmaf(v[i], of_slot, bias[i]);
  }

  // Leaves four results.
  template <class Gated>
  __device__ __forceinline__ void apply_gates(float (&v)[8], Gated gated) const {
    const Activation& activation = epilogue.activation;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      v[i] = gated(activation, activation.interleaved ? v[2 * i] : v[i],
                   activation.interleaved ? v[2 * i + 1] : v[4 + i]);
  }

  // The usual case, without a branch, so that the warp's rows overlap.
  template <bool Gated>
  __device__ __forceinline__ void write_plain(int first) const {
    const int n = (tile.n >> Gated) + 4 * lane_id(), head = tile.head, rows = tile.rows;
    Out* out =
        static_cast<Out*>(p.out.data) + (tile.out_row + first + warp()) * p.out_row_stride + n;
    Words<2> results[kRows / kWarps][2];
#pragma unroll
    for (int i = 0; i < kRows / kWarps; ++i) {
      float v[8];
      read_scaled(first + warp() + i * kWarps, v);
      weigh_and_add_bias(first + warp() + i * kWarps, v);
      if (Gated) apply_gates(v, common_gated);
      results[i][0] = rounded<2>(v, kIsHalf<Out>), results[i][1] = rounded<2>(v + 4, kIsHalf<Out>);
    }
#pragma unroll
    for (int i = 0; i < kRows / kWarps; ++i, out += kWarps * p.out_row_stride) {
      const bool real = in_range(first + warp() + i * kWarps - head, rows - head);
      if (real && n < p.n >> Gated) store(out, results[i][0]);
      if (real && !Gated && n + 128 < p.n) store(out + 128, results[i][1]);
    }
  }

  __device__ __forceinline__ void write_row(int row) const {
    const int64_t out_row = tile.out_row + row;
    float v[8];
    read_scaled(row, v);
    if (epilogue.preactivation)
      store_both({epilogue.preactivation, epilogue.dtype}, out_row * p.n, 1, v);
    weigh_and_add_bias(row, v);
    if (epilogue.activation.gated()) {
      apply_gates(v, activate);
      const int n = tile.n / 2 + 4 * lane_id();
      return store_vector(p.out, out_row * p.out_row_stride + n, 1, v, p.n / 2 - n);
    }
    if (epilogue.activation.ungated()) {
#pragma unroll
      for (float& value : v) value = ungated(epilogue.activation, value);
    }
#pragma unroll
    for (int i = 0; i < 8 && kMayAccumulate; ++i) {
      if (const int n = weight_row(column(i / 4)) + i % 4; epilogue.accumulates && n < p.n)
        v[i] += read_float(p.out, out_row * p.out_row_stride + n * p.out_n_stride);
    }
    store_both(p.out, out_row * p.out_row_stride, p.out_n_stride, v);
  }

  float scale[8], bias[8];
  float x_scale = 1.f, weight = 1.f;  // lane i has those of the warp's i-th row
};

}  // namespace gmg::portable
