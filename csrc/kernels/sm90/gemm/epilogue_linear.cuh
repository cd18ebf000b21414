// A consumer warpgroup scales its sums, adds the bias, rounds once and stores.
//
// The sums are transposed, since w is wgmma's A. They leave in subtiles through shared memory: by
// TMA where the result allows, and otherwise as FP32 to plain stores.
#pragma once

#include "kernels/sm90/gemm/block.cuh"

namespace gmg::sm90::gemm {

template <class S>
class LinearEpilogue : Block<S> {
  using B = Block<S>;
  using B::memory, B::p, B::params;

 public:
  __device__ __forceinline__ LinearEpilogue(const B& block, int warpgroup)
      : B(block), warpgroup(warpgroup) {}

  // Fetches the tile's scales, far ahead of their use.
  __device__ __forceinline__ void prepare(const Tile& tile) {
    renumber();
    if (!S::kScaled && p.epilogue.accumulates) [[unlikely]]
      prefetch_result(tile);
    if constexpr (S::kScaled) {
      const auto fetch = [&](float& to, const float* from, bool real) {
        if (real && tile.k_end > tile.k_begin)
          return copy4(cute::cast_smem_ptr_to_uint(&to), from, true);
        to = 1.f;
      };
      auto& scales = memory.scales[warpgroup];
#pragma unroll
      for (int row = thread(); S::kFp8 && row < S::kTokens; row += 128) {
        fetch(scales.x[row], p.x.row_scale + tile.out_row + row, p.x.row_scale && row < tile.rows);
      }
      if (const int n = first_n(tile) + thread(); thread() < 64 * S::kRowTiles) {
        fetch(scales.w[thread()], p.w.scale_of_row(tile.group, n), p.w.row_scale && n < p.n);
      }
      commit_copies();
    }
  }

  __device__ __forceinline__ void write(const Tile& tile,
                                        const float (&sum)[S::kRowTiles][S::kTokens / 2]) {
    renumber();
    if constexpr (S::kScaled) {
      wait_for_copies<0>(0);
      sync();
    }
    if (this->s.stores_boxes)
      return for_each_subtile(tile, sum, [&](auto&... subtile) { store_box(tile, subtile...); });
    for_each_subtile(tile, sum, [&](auto&... subtile) { store_elements(tile, subtile...); });
  }

  // Waits until TMA has read all subtiles.
  __device__ __forceinline__ void finish() const {
    if (thread() == 0) cute::tma_store_wait<0>();
  }

 private:
  static constexpr int kValues = kSubtileTokens / 2;

  __device__ __forceinline__ void renumber() { number = thread_number(); }
  __device__ int thread() const { return number % 128; }
  __device__ uint32_t lane_id() const { return number % 32; }
  __device__ void sync() const { sync_threads<128>(1 + warpgroup); }
  __device__ int first_n(const Tile& tile) const {
    return tile.n + (S::kPingPong ? 0 : warpgroup * 64 * S::kRowTiles);
  }
  __device__ uint32_t subtiles() const {
    return cute::cast_smem_ptr_to_uint(memory.subtiles[warpgroup]);
  }

  __device__ __forceinline__ void prefetch_result(const Tile& tile) const {
    const int size = p.out.dtype == DType::kFloat32 ? 4 : 2, n = first_n(tile) + thread() % 8 * 16;
    if (p.out_n_stride != 1 || thread() % 8 >= 4 * S::kRowTiles || n >= p.n) return;
#pragma unroll 1
    for (int row = thread() / 8; row < tile.rows; row += 16)
      prefetch_l2(static_cast<char*>(p.out.data) +
                  size * ((tile.out_row + row) * p.out_row_stride + n));
  }

  // Calls write_subtile(values, row, n). Value 4b + 2h + i is row 8b + 2c + i and column 16 * warp
  // + 8h + g.
  template <class Write>
  __device__ __forceinline__ void for_each_subtile(const Tile& tile,
                                                   const float (&sum)[S::kRowTiles][S::kTokens / 2],
                                                   Write write_subtile) const {
    constexpr float kFactor = S::Format::template kFactor<typename S::Element>;
#pragma unroll
    for (int t = 0; t < S::kRowTiles; ++t) {
      const int n = first_n(tile) + 64 * t, own = thread() / 32 * 16 + lane_id() / 4;
      float scale[2] = {1.f, 1.f}, bias[2] = {};
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        if constexpr (S::kScaled) scale[h] = memory.scales[warpgroup].w[64 * t + own + 8 * h];
        if (p.epilogue.bias.data && tile.group >= 0)
          bias[h] = read_float(p.epilogue.bias,
                               int64_t{tile.group} * p.n + min(n + own + 8 * h, p.n - 1));
      }
#pragma unroll
      for (int row = 0; row < S::kTokens; row += kSubtileTokens) {
        if (row >= tile.rows) continue;
        float values[kValues];
#pragma unroll
        for (int i = 0; i < kValues; ++i) {
          float value = sum[t][row / 2 + i] * kFactor;
          if constexpr (S::kFp8) {
            const auto two =
                load<float2>(memory.scales[warpgroup].x + row + i / 4 * 8 + lane_id() % 4 * 2);
            value *= i % 2 ? two.y : two.x;
          }
          values[i] = fmaf(value, scale[i / 2 % 2], bias[i / 2 % 2]);
        }
        write_subtile(values, row, n);
      }
    }
  }

  __device__ __forceinline__ void store_box(const Tile& tile, const float (&values)[kValues],
                                            int row, int n) {
    uint32_t pairs[kValues / 2];
    round_pairs(values, pairs,
                S::kFp8 ? p.out.dtype == DType::kFloat16 : kIsHalf<typename S::Element>);
    const uint32_t subtile = subtiles() + stored++ % S::kSubtiles * kSubtileBytes;
    const uint32_t own = subtile + swizzled(lane_id() / 16 * 8 + lane_id() % 8,
                                            thread() / 32 * 32 + lane_id() / 8 % 2 * 16);
#pragma unroll
    for (int i = 0; i < kValues / 2; i += 4) {
      cute::SM90_U16x8_STSM_T::copy(
          pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3],
          *static_cast<cute::uint128_t*>(__cvta_shared_to_generic(own + i * 512)));
    }
    fence_proxy_async();
    if (thread() == 0)
      cute::tma_store_wait<S::kSubtiles - 2>();  // the next subtile's place is free
    sync();
    const bool whole = B::template owns<kSubtileTokens>(tile, row);
    if (thread() == 0) {
      if (whole) this->store_subtile(tile, subtile, row, n);
      cute::tma_store_arrive();  // the wait above counts a group for every subtile
    }
    if (!whole) this->template store_own_rows<kSubtileTokens, 128>(tile, subtile, row, n, thread());
  }

  // In a subtile of FP32 values. Few banks conflict, whether lanes run along rows or columns.
  __device__ uint32_t place(int r, int column) const {
    return subtiles() + r * 256 + 4 * (column ^ (r % 8 * 4 + r / 8));
  }

  template <class Out>
  __device__ __forceinline__ void store_fours(const Tile& tile, int row, int n, Out* out) {
    struct alignas(4 * sizeof(Out)) Four {
      Out value[4];
    };
    using Bits = Words<sizeof(Out)>;
    const int r = thread() / 16, column = thread() % 16 * 4;
    out += (tile.out_row + row + r) * p.out_row_stride + n + column;
    const auto is_real = [&](int i) {
      return in_range(row + r + 8 * i - tile.head, tile.rows - tile.head) && n + column < p.n;
    };
    Bits before[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (p.epilogue.accumulates && is_real(i))
        before[i] = load<Bits>(out + 8 * i * p.out_row_stride);
    }
    sync();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto sums = load_shared<Words<4>>(place(r, column) + 8 * i * 256);
      auto total = bit_cast<Four>(before[i]);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        total.value[j] = __uint_as_float(sums[j ^ i]) + float(total.value[j]);
      if (is_real(i)) store(out + 8 * i * p.out_row_stride, bit_cast<Bits>(total));
    }
    sync();
  }

  __device__ __forceinline__ void store_elements(const Tile& tile, const float (&values)[kValues],
                                                 int row, int n) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      store_shared(place(i / 4 * 8 + lane_id() % 4 * 2 + i % 2,
                         thread() / 32 * 16 + i / 2 % 2 * 8 + lane_id() / 4),
                   values[i]);
    }
    if (!S::kScaled && this->s.stores_fours) {
      using T = std::conditional_t<S::kScaled, float, typename S::Element>;
      return with_element_type<T>(p.out, [&](auto* out) { store_fours(tile, row, n, out); });
    }
    sync();
    const bool along_n = p.out_n_stride == 1;
    int r = along_n ? thread() / 64 : thread() % 32,
        column = along_n ? thread() % 64 : thread() / 32;
    int64_t index = (tile.out_row + row + r) * p.out_row_stride + (n + column) * p.out_n_stride;
#pragma unroll 1
    for (int i = 0; i < kValues; ++i) {
      if (row + r >= tile.head && row + r < tile.rows && n + column < p.n) {
        const float value = load_shared<float>(place(r, column));
        write_float(p.out, index,
                    p.epilogue.accumulates ? value + read_float(p.out, index) : value);
      }
      r += 2 * along_n, column += 4 * !along_n,
          index += along_n ? 2 * p.out_row_stride : 4 * p.out_n_stride;
    }
    sync();
  }

  const int warpgroup;
  uint32_t stored = 0, number = threadIdx.x;
};

}  // namespace gmg::sm90::gemm
