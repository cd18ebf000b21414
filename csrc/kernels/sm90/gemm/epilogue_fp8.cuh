// The fused epilogue after Fp8GatherMainloop. Four lanes hold a row's 128 activations, and can
// quantise them by themselves. Each warp stores its own 16 rows.
#pragma once

#include "kernels/shared/epilogue/activation.cuh"
#include "kernels/sm90/gemm/gather.cuh"

namespace gmg::sm90::gemm {

template <class S>
struct Fp8Epilogue : Block<S> {
  using Block<S>::memory, Block<S>::p;
  // Value 4b + 2h + i is row 8h + g and column 8b + 2c + i.
  using Half = float[kFp8Block / 2];

  uint32_t number = thread_number();

  __device__ int first_of_warp() const { return number / 32 * 16; }
  __device__ uint32_t subtile() const {
    return cute::cast_smem_ptr_to_uint(memory.subtiles) + first_of_warp() * 128;
  }

  // Stores the warp's 16 staged lines at the bytes of a row from `first` on, as far as `end`.
  __device__ __forceinline__ void store_lines(const Tile& tile, void* to, int64_t stride, int first,
                                              int end) const {
    const int own = number % 32 / 8, row = first_of_warp() + own, byte = number % 8 * 16;
    uint8_t* out = static_cast<uint8_t*>(to) + (tile.row + row) * stride + first + byte;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      const auto chunk = load_shared<uint4>(subtile() + swizzled(own + i, byte));
      if (row + i < tile.rows && first + byte < end) store(out + i * stride, chunk);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void store_16_bits(const Tile& tile, const Half& values, void* to,
                                                int64_t stride, int first, int end) const {
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      uint32_t pairs[16];
      round_pairs(values + 32 * part, pairs, p.epilogue.dtype == DType::kFloat16);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        cute::SM90_U32x4_STSM_N::copy(
            pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3],
            *static_cast<cute::uint128_t*>(__cvta_shared_to_generic(
                subtile() + swizzled(number % 16, 32 * i + number % 32 / 16 * 16))));
      }
      store_lines(tile, to, 2 * stride, 2 * first + 128 * part, 2 * end);
    }
  }

  __device__ __forceinline__ void store_quantized(const Tile& tile, const Half& values, int first,
                                                  int end) const {
    const int g = number % 32 / 4, c = number % 4;
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < kFp8Block / 2; ++i) {
      if (first + i / 8 * 16 < end)
        largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], fabsf(values[i]));
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      for (int distance = 1; distance < 4; distance *= 2)
        largest[h] = fmaxf(largest[h], __shfl_xor_sync(~0u, largest[h], distance));
      const float scale = fp8_scale<false>(largest[h]), inverse = __fdividef(1.f, scale);
      if (const int row = first_of_warp() + 8 * h + g; c == 0 && row < tile.rows && first < end)
        p.epilogue
            .out_scales[int64_t{tile.row + row} * ceil_div(end, kFp8Block) + first / kFp8Block] =
            scale;
      const uint32_t own = subtile() + swizzled(8 * h + g, 2 * c);
#pragma unroll
      for (int b = 0; b < kFp8Block / 8; ++b) {
        const float2 two{values[4 * b + 2 * h] * inverse, values[4 * b + 2 * h + 1] * inverse};
        store_shared<uint16_t>(own ^ 8 * b,
                               __nv_cvt_float2_to_fp8x2(two, __NV_SATFINITE, __NV_E4M3));
      }
    }
    store_lines(tile, p.out.data, p.out_row_stride, first, end);
  }

  // Calls apply(value, column_value(n)) for all sums. The warp fetches its 256 columns' values
  // once.
  template <class Fetch, class Apply>
  __device__ __forceinline__ void for_columns(const Tile& tile, Half (&sum)[2], Fetch column_value,
                                              Apply apply) const {
#pragma unroll 4
    for (int i = number % 32; i < 256; i += 32)
      store_shared(subtile() + 4 * i,
                   column_value(min(first_row(*this, tile, i / 64) + i % 64, p.n - 1)));
    __syncwarp();
#pragma unroll
    for (int b = 0; b < 32; ++b) {
      const auto two = load_shared<float2>(subtile() + 32 * b + number % 4 * 8);
#pragma unroll
      for (int i = 0; i < 4; ++i) apply(sum[b / 16][b % 16 * 4 + i], i % 2 ? two.y : two.x);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void write(const Tile& tile, Half (&sum)[2]) {
    const EpilogueArgs& epilogue = p.epilogue;
    if (p.w.row_scale) {
      for_columns(
          tile, sum, [&](int n) { return *p.w.scale_of_row(tile.group, n); },
          [](float& value, float scale) { value *= scale; });
    }
    if (epilogue.preactivation) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        store_16_bits(tile, sum[half], epilogue.preactivation, p.n,
                      first_row(*this, tile, 2 * half), last_row(*this, 2 * half));
    }
    if (epilogue.row_weight || p.epilogue.bias.data) {
      float weights[2] = {1.f, 1.f};
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        if (epilogue.row_weight)
          weights[h] = __ldcg(epilogue.row_weight + tile.row +
                              min(first_of_warp() + 8 * h + int(number % 32) / 4, tile.rows - 1));
      }
#pragma unroll
      for (int i = 0; i < kFp8Block; ++i) sum[i / 64][i % 64] *= weights[i / 2 % 2];
      for_columns(
          tile, sum,
          [&](int n) { return read_float_or(p.epilogue.bias, int64_t{tile.group} * p.n + n, 0.f); },
          [](float& value, float bias) { value += bias; });
    }
    const bool gated = epilogue.activation.gated();
    const auto activate = [&](auto of) {
#pragma unroll
      for (int i = 0; i < kFp8Block / 2; ++i) sum[0][i] = of(sum[0][i], sum[1][i]);
    };
    with_gated(epilogue.activation, activate, [] {});
#pragma unroll 1
    for (int half = 0; half < 2 - gated; ++half) {
      number = thread_number();
      if (!gated) {
#pragma unroll
        for (int i = 0; i < kFp8Block / 2; ++i)
          sum[0][i] = ungated(epilogue.activation, half ? sum[1][i] : sum[0][i]);
      }
      const int first = (tile.n >> gated) + kFp8Block * half, end = p.n >> gated;
      epilogue.out_scales ? store_quantized(tile, sum[0], first, end)
                          : store_16_bits(tile, sum[0], p.out.data, p.out_row_stride, first, end);
    }
  }
};

}  // namespace gmg::sm90::gemm
