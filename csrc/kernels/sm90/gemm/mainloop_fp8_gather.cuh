// The two warpgroups that multiply FP8 by FP8, and their epilogue.
//
// Here x is wgmma's A. A warpgroup has 64 rows of it and all 256 columns, so four lanes hold a
// row's 128 activations and can quantise them by themselves. Each warp stores its own 16 rows.
#pragma once

#include <cfloat>
#include <cute/arch/copy_sm90.hpp>

#include "kernels/shared/epilogue/activation.cuh"
#include "kernels/sm90/gemm/fused_block.cuh"

namespace gmg::sm90::fused {

template <class S>
struct Fp8GatherMainloop : Block<S> {
  using B = Block<S>;
  using B::memory, B::p, B::s, typename B::PipelineState;
  // Value 4b + 2h + i is row 8h + g and column 8b + 2c + i.
  using Half = float[kFp8Block / 2];

  const int warpgroup;
  PipelineState at{};
  uint32_t number = threadIdx.x;

  __device__ int first_of_warp() const { return number / 32 * 16; }
  __device__ uint32_t subtile() const {
    return cute::cast_smem_ptr_to_uint(memory.subtiles) + first_of_warp() * 128;
  }

  // The tensor cores serve the other warpgroup while this one scales. That takes nearly as long as
  // a product, so whatever else a stage needs is done while its own are under way.
  __device__ __forceinline__ void multiply(Half (&sum)[2], int stages) {
    Half product[1] = {};
    const uint32_t own = kept(S::kScalesAt + 4 * (threadIdx.x / 32 * 16 + lane_id() / 4));
    // Where ptxas can see that a product overwrites its registers, it moves them about and spills.
    const bool never = s.stages == 0, scaled = fusion_of(*this).weights.scale;
    const auto start = [&](int half) {
      const uint32_t w = this->operand_address(at);
      grouped::start_product<typename S::Element, kFp8Block, true, true>(
          product, w + (S::kWBytes + warpgroup * kBoxBytes) / 16, w + half * (2 * kBoxBytes / 16),
          never);
    };
    this->wait_for(at);
#pragma unroll 1
    do {
      const uint32_t used = at.stage, stage = this->address(at);
      start(0);
      const float2 of_w =
          scaled ? load_shared<float2>(stage + S::kScalesAt + 4 * S::kTokens) : float2{1.f, 1.f};
      const float top = load_shared<float>(stage + own),
                  bottom = load_shared<float>(stage + own + 32);
      float scales[] = {top * of_w.x, bottom * of_w.x, top * of_w.y, bottom * of_w.y};
      pin(scales);
      cute::warpgroup_wait<0>();
      grouped::add_scaled(sum[0], product[0], scales[0], scales[1]);
      start(1);
      this->advance(at);
      if (stages != 1) this->wait_for(at);
      cute::warpgroup_wait<0>();
      this->release(used);
      grouped::add_scaled(sum[1], product[0], scales[2], scales[3]);
    } while (--stages > 0);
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
      grouped::round_pairs(values + 32 * part, pairs, fusion_of(*this).dtype == DType::kFloat16);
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
      const float scale = fmaxf(largest[h] * (1.f / 448.f), FLT_MIN),
                  inverse = __fdividef(1.f, scale);
      if (const int row = first_of_warp() + 8 * h + g; c == 0 && row < tile.rows && first < end)
        fusion_of(*this)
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
    const Fusion& fusion = fusion_of(*this);
    number = thread_number();
    if (p.w_scale.data) {
      for_columns(
          tile, sum,
          [&](int n) {
            return p.w_scale.data[tile.group * p.w_scale.group_stride + p.rows_per_scale.divide(n)];
          },
          [](float& value, float scale) { value *= scale; });
    }
    if (fusion.preactivation) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        store_16_bits(tile, sum[half], fusion.preactivation, p.n, first_row(*this, tile, 2 * half),
                      last_row(*this, 2 * half));
    }
    if (fusion.weight || p.bias.data) {
      float weights[2] = {1.f, 1.f};
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        if (fusion.weight)
          weights[h] = __ldcg(fusion.weight + tile.row +
                              min(first_of_warp() + 8 * h + int(number % 32) / 4, tile.rows - 1));
      }
#pragma unroll
      for (int i = 0; i < kFp8Block; ++i) sum[i / 64][i % 64] *= weights[i / 2 % 2];
      for_columns(
          tile, sum,
          [&](int n) { return read_float_or(p.bias, int64_t{tile.group} * p.n + n, 0.f); },
          [](float& value, float bias) { value += bias; });
    }
    const bool gated = fusion.activation.gated();
    if (fusion.activation.is_silu()) {
#pragma unroll
      for (int i = 0; i < kFp8Block / 2; ++i) sum[0][i] = silu(sum[0][i]) * sum[1][i];
    } else if (gated) {
#pragma unroll
      for (int i = 0; i < kFp8Block / 2; ++i)
        sum[0][i] = gmg::gated(fusion.activation, sum[0][i], sum[1][i]);
    }
#pragma unroll 1
    for (int half = 0; half < 2 - gated; ++half) {
      number = thread_number();
      if (!gated) {
#pragma unroll
        for (int i = 0; i < kFp8Block / 2; ++i) sum[0][i] = relu2(half ? sum[1][i] : sum[0][i]);
      }
      const int first = (tile.n >> gated) + kFp8Block * half, end = p.n >> gated;
      fusion.out_scales ? store_quantized(tile, sum[0], first, end)
                        : store_16_bits(tile, sum[0], p.out.data, p.out_row_stride, first, end);
    }
  }

  __device__ __forceinline__ void run() {
    this->for_each_tile([&](const Tile& tile, uint32_t) __attribute__((always_inline)) {
      if (64 * warpgroup + tile.head >= tile.rows) {
#pragma unroll 1
        for (int stages = B::stages_of(tile); stages > 0; --stages, this->advance(at)) {
          memory.full[at.stage].wait(at.phase);
          this->release(at.stage);
        }
        return;
      }
      Half sum[2] = {};
      multiply(sum, B::stages_of(tile));
      write(tile, sum);
    });
  }
};

}  // namespace gmg::sm90::fused
