// What epilogue_fused.cuh does, with the same roundings, for a warpgroup that has one box of w. It
// adds no adapter's term.
//
// With a gate, a thread's two rows are a gate and its up, so the warpgroup has 32 columns of the
// result.
#pragma once

#include "kernels/sm90/gemm/epilogue_fused.cuh"
#include "kernels/sm90/gemm/one_box.cuh"

namespace gmg::sm90::gemm {

template <class S>
class OneBoxEpilogue : FusedEpilogue<S> {
  using E = FusedEpilogue<S>;
  using E::memory, E::p, E::number, E::warpgroup, E::subtile, E::thread, E::set, E::for_each_value,
      typename E::T;
  using Box = float[S::kTokens / 2];
  // One store of matrices by each warp fills a piece. The warpgroups have two places each, for as
  // many pieces as fit.
  static constexpr int kPieceBytes = 2048,
                       kPlaceBytes = sizeof memory.subtiles / (S::kConsumerWarps / 2);

 public:
  using E::E;

  // Each warp fetches the scales of its weight rows, far ahead of their use.
  __device__ __forceinline__ void prepare(const Tile& tile) {
    if (!p.w.row_scale) return;
    renumber();
    if (number % 4 < 2)
      copy4(cute::cast_smem_ptr_to_uint(own_scales() + number % 2),
            p.w.scale_of_row(tile.group, min(weight_row(tile, number % 2), p.n - 1)), true);
  }

  __device__ __forceinline__ void write(const Tile& tile, Box (&boxes)[1]) {
    const EpilogueArgs& epilogue = p.epilogue;
    const Activation& activation = epilogue.activation;
    Box& sum = boxes[0];
    renumber();
    scale(tile, sum);
    if (epilogue.preactivation) [[unlikely]]
      save(tile, sum);
    if (epilogue.row_weight) [[unlikely]]
      this->weigh(tile, boxes);
    if (epilogue.bias.data) add_bias(tile, sum);
    if (!activation.gated()) {
      if (activation.ungated())
        for_each_value(tile, [&](int i) { set(sum[i], ungated(activation, sum[i])); });
      return store<64>(tile, sum);
    }
    const auto activate = [&](auto gated) {
      for_each_value(tile, [&](int i) {
        if (i % 4 < 2) set(sum[i], gated(sum[i], sum[i + 2]));
      });
    };
    with_gated(activation, activate, [] {});
    store<32>(tile, sum);
  }

 private:
  __device__ void renumber() { number = thread_number(), warpgroup = number / 128; }
  __device__ bool is_half() const {
    return S::kFp8 ? p.epilogue.dtype == DType::kFloat16 : kIsHalf<T>;
  }
  __device__ float* own_scales() const { return memory.scales[warpgroup].w + thread() / 4 * 2; }

  // In w, of the thread's row g + 8r.
  __device__ __forceinline__ int weight_row(const Tile& tile, int r) const {
    const Activation& activation = p.epilogue.activation;
    return (tile.n >> activation.halves()) +
           one_box_row(activation, number / 32, number % 32 / 4, r, p.n >> 1);
  }

  __device__ __forceinline__ void scale(const Tile& tile, Box& sum) const {
    float factors[2] = {S::Format::template kFactor<T>, S::Format::template kFactor<T>};
    if (p.w.row_scale) {
      wait_for_all_copies(), __syncwarp();
      factors[0] *= own_scales()[0], factors[1] *= own_scales()[1];
    } else if (S::Format::template kFactor<T> == 1) {
      return;
    }
    for_each_value(tile, [&](int i) { set(sum[i], sum[i] * factors[i / 2 % 2]); });
  }

  __device__ __forceinline__ void add_bias(const Tile& tile, Box& sum) const {
    float biases[2];
#pragma unroll
    for (int r = 0; r < 2; ++r)
      biases[r] = read_float(p.epilogue.bias,
                             int64_t{tile.group} * p.n + min(weight_row(tile, r), p.n - 1));
    for_each_value(tile, [&](int i) { set(sum[i], sum[i] + biases[i / 2 % 2]); });
  }

  // Value by value, which suits every order of gate and up. Only training needs it.
  __device__ __forceinline__ void save(const Tile& tile, const Box& sum) const {
    const int top = weight_row(tile, 0), down = weight_row(tile, 1) - top, first = number % 4 * 2;
    const int top_rows = top < last_row(*this, 0) ? tile.rows - first : 0,
              bottom_rows = top + down < p.n ? tile.rows - first : 0;
    uint16_t* out = static_cast<uint16_t*>(p.epilogue.preactivation) +
                    int64_t{tile.out_row + first} * p.n + top;
    for_each_value(tile, [&](int i) {
      if (i % 4 >= 2) return;
      const int row = i / 4 * 8 + i % 2;
      const float values[] = {sum[i], sum[i + 2]};
      const uint32_t two = rounded<1>(values, is_half())[0];
      if (row < top_rows) out[0] = two;
      if (row < bottom_rows) out[down] = two >> 16;
      out += i % 2 ? 7 * p.n : p.n;
    });
  }

  // The warpgroup's `Columns` of the result. With 32, they are in the top rows' registers.
  template <int Columns>
  __device__ __forceinline__ void store(const Tile& tile, const Box& sum) {
    constexpr int kLine = 2 * Columns, kChunks = Columns / 8, kRows = kPieceBytes / kLine,
                  kPieces = kPlaceBytes / kPieceBytes;
    renumber();
    const int warp = thread() / 32, r = thread() / kChunks, chunk = number % kChunks,
              first = tile.n / (64 / Columns) + Columns * warpgroup, end = p.n / (64 / Columns);
    const bool permutes = p.epilogue.permutes_out;
    // K-permuted rows end in a whole 32 values, of which the last 16 may be zeros.
    const int own_chunk = permutes ? chunk & 4 : chunk, own = first + 8 * own_chunk,
              rows = own < end ? tile.rows - r : 0;
    const uint32_t places =
                       cute::cast_smem_ptr_to_uint(memory.subtiles) + 2 * kPlaceBytes * warpgroup,
                   read = places + chunk_offset<kLine>(r, own_chunk),
                   written = places + (Columns == 32
                                           ? chunk_offset<kLine>(number % 32, warp)
                                           : chunk_offset<kLine>(number % 32 / 16 * 8 + number % 8,
                                                                 2 * warp + number / 8 % 2));
    uint16_t* out = static_cast<uint16_t*>(p.out.data) + (tile.out_row + r) * p.out_row_stride +
                    first + 8 * chunk;
#pragma unroll
    for (int start = 0; start < S::kTokens; start += kPieces * kRows) {
      if (start > 0 && start >= tile.rows) break;
      subtile ^= kPlaceBytes;
#pragma unroll
      for (int i = 0, row = start; i < kPieces && row < S::kTokens; ++i, row += kRows) {
        float values[8];
#pragma unroll
        for (int j = 0; j < 8; ++j)
          values[j] = sum[row / 2 + (Columns == 32 ? j / 2 * 4 + j % 2 : j)];
        const Words<4> packed = rounded<4>(values, is_half());
        cute::SM90_U16x8_STSM_T::copy(packed[0], packed[1], packed[2], packed[3],
                                      *static_cast<cute::uint128_t*>(__cvta_shared_to_generic(
                                          written + subtile + i * kPieceBytes)));
      }
      sync_threads<128>(1 + warpgroup);
#pragma unroll
      for (int i = 0, row = start; i < kPieces && row < S::kTokens; ++i, row += kRows) {
        const uint32_t from = read + subtile + i * kPieceBytes;
        this->store_if(row < rows, out,
                       permutes ? this->permuted_chunk(from, chunk % 4, own + 16 < end)
                                : load_shared<Words<4>>(from));
        out += kRows * p.out_row_stride;
      }
    }
  }
};

}  // namespace gmg::sm90::gemm
