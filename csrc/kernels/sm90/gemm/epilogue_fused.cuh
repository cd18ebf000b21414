// A consumer warpgroup scales its sums, applies the bias and the activation, and stores.
//
// Each step changes the sums in place, so one that the problem lacks costs a single branch. The
// sums are transposed, since w is wgmma's A, and leave in subtiles through shared memory.
#pragma once

#include "kernels/shared/epilogue/activation.cuh"
#include "kernels/sm90/gemm/low_rank.cuh"

namespace gmg::sm90::gemm {

template <class S>
class FusedEpilogue : protected Block<S> {
 protected:
  using B = Block<S>;
  using B::memory, B::p;
  using T = typename S::Element;
  // For each of two boxes. Value 4b + 2h + i is row 8b + 2c + i and column 16 * warp + 8h + g.
  using Accumulators = float[2][S::kTokens / 2];
  static constexpr int kRows = kSubtileTokens, kValues = kRows / 2;
  static constexpr bool kSplitsK = S::kProducer == Producer::kGatherK;

 public:
  __device__ __forceinline__ FusedEpilogue(const B& block, int warpgroup)
      : B(block), warpgroup(warpgroup) {}

  // Each warp fetches the scales of its weight rows, far ahead of their use.
  __device__ __forceinline__ void prepare(const Tile& tile) {
    if constexpr (!kSplitsK) {
      if (p.epilogue.low_rank.rank > 0 && tile.head == 0) [[unlikely]]
        LowRankAdder<S>{*this, tile}.stage(0);
    }
    if constexpr (S::kScaled) {
      if (!p.w.row_scale) return;
      renumber();
      const int t = number % 32 / 16, column = thread() / 32 * 16 + number % 16,
                n = min(first_column(tile, t) + column, p.n - 1);
      copy4(cute::cast_smem_ptr_to_uint(memory.scales[warpgroup].w + 64 * t + column),
            p.w.scale_of_row(tile.group, n), true);
    }
  }

  __device__ __forceinline__ void write(const Tile& tile, Accumulators& sum) {
    const EpilogueArgs& epilogue = p.epilogue;
    const Activation& activation = epilogue.activation;
    renumber();
    if constexpr (S::kScaled) scale(tile, sum);
    if (tile.head > 0) return;
    if constexpr (kSplitsK) return store_both(tile, sum, p.out.data, p.out_row_stride);
    add_low_rank(tile, sum);

    const bool linear = activation.is_none();
    if (linear && p.epilogue.bias.data) add_bias(tile, sum);
    if (linear || epilogue.preactivation)
      store_both(tile, sum, linear ? p.out.data : epilogue.preactivation,
                 linear ? p.out_row_stride : p.n);
    if (linear) return;

    if (epilogue.row_weight) weigh(tile, sum);
    if (p.epilogue.bias.data) add_bias(tile, sum);
    if (activation.interleaved) deinterleave(tile, sum);
    const auto activate = [&](auto gated) {
      for_each_value(tile, [&](int i) { set(sum[0][i], gated(sum[0][i], sum[1][i])); });
    };
    with_gated(activation, activate, [&] {
      for_each_value(tile, [&](int i) {
        set(sum[0][i], ungated(activation, sum[0][i])),
            set(sum[1][i], ungated(activation, sum[1][i]));
      });
    });
    const bool gates = activation.gated();
    const auto store_result = [&]<bool Pairs>(std::bool_constant<Pairs>) {
      store<Pairs>(tile, sum[0], p.out.data, p.out_row_stride,
                   gates ? tile.n / 2 + 64 * warpgroup : first_column(tile, 0), p.n >> gates,
                   activation.interleaved);
      if (!gates)
        store<Pairs>(tile, sum[1], p.out.data, p.out_row_stride, first_column(tile, 1), p.n, false);
    };
    epilogue.permutes_out ? store_result(std::true_type{}) : store_result(std::false_type{});
  }

  __device__ void finish() const {}

 protected:
  __device__ void renumber() {
    number = thread_number();
    // This main loop has no register to keep it in.
    if (S::Format::kWideScales) warpgroup = number / 128;
  }
  __device__ int thread() const { return number % 128; }
  __device__ int own_column() const { return thread() / 32 * 16 + number % 32 / 4; }
  __device__ __forceinline__ int first_column(const Tile& tile, int t) const {
    return kSplitsK ? tile.n + 64 * t : first_row(*this, tile, 2 * warpgroup + t);
  }

  // The fence keeps each sum in its register.
  __device__ __forceinline__ static void set(float& sum, float value) {
    sum = value;
    cute::warpgroup_fence_operand(sum);
  }

  // Calls visit(i) for the values of a box, in whole subtiles as far as the tile has rows.
  template <class Visit>
  __device__ __forceinline__ static void for_each_value(const Tile& tile, Visit visit) {
#pragma unroll
    for (int row = 0; row < S::kTokens; row += kRows) {
      if (row > 0 && row >= tile.rows) break;
#pragma unroll
      for (int i = row / 2; i < row / 2 + kValues && i < S::kTokens / 2; ++i) visit(i);
    }
  }

  __device__ __forceinline__ void scale(const Tile& tile, Accumulators& sum) const {
    if (S::Format::template kFactor<T> == 1 && !p.w.row_scale) return;
    if (p.w.row_scale) wait_for_all_copies(), __syncwarp();
    float factors[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      factors[i / 2][i % 2] =
          S::Format::template kFactor<T> *
          (p.w.row_scale ? memory.scales[warpgroup].w[i / 2 * 64 + own_column() + i % 2 * 8] : 1.f);
    }
    for_each_value(tile, [&](int i) {
      set(sum[0][i], sum[0][i] * factors[0][i / 2 % 2]),
          set(sum[1][i], sum[1][i] * factors[1][i / 2 % 2]);
    });
  }

  __device__ __forceinline__ void add_low_rank(const Tile& tile, Accumulators& sum) const {
    if constexpr (!kSplitsK) {
      if (p.epilogue.low_rank.rank == 0) [[likely]]
        return;
      LowRankAdder<S>{*this, tile}.add(
          sum, [&](int r) { return r / 2 * 64 + own_column() + r % 2 * 8; });
    }
  }

  __device__ __forceinline__ void add_bias(const Tile& tile, Accumulators& sum) const {
    float biases[2][2];
    const auto read = [&](auto* all) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        biases[i / 2][i % 2] =
            all[int64_t{tile.group} * p.n +
                min(first_column(tile, i / 2) + own_column() + i % 2 * 8, p.n - 1)];
      }
    };
    with_element_type<T>(p.epilogue.bias, read);
    for_each_value(tile, [&](int i) {
      set(sum[0][i], sum[0][i] + biases[0][i / 2 % 2]),
          set(sum[1][i], sum[1][i] + biases[1][i / 2 % 2]);
    });
  }

  template <int Boxes>
  __device__ __forceinline__ void weigh(const Tile& tile,
                                        float (&sum)[Boxes][S::kTokens / 2]) const {
    float weights[ceil_div(S::kTokens, 32)];
#pragma unroll
    for (int i = 0; i < ceil_div(S::kTokens, 32); ++i)
      weights[i] = __ldcg(p.epilogue.row_weight + tile.out_row +
                          min(int(32 * i + number % 32), tile.rows - 1));
    for_each_value(tile, [&](int i) {
      if (i % 4 >= 2) return;
      const float weight =
          __shfl_sync(~0u, weights[i / kValues], i % kValues / 4 * 8 + number % 4 * 2 + i % 2);
#pragma unroll
      for (int j = 0; j < 2 * Boxes; ++j)
        set(sum[j / 2][i + j % 2 * 2], sum[j / 2][i + j % 2 * 2] * weight);
    });
  }

  // A gate and its up lie four lanes apart. Afterwards sum[0] has gates and sum[1] ups, and h tells
  // the box: the column is 32h + 8 * warp + g.
  __device__ __forceinline__ void deinterleave(const Tile& tile, Accumulators& sum) const {
    const int g = number % 32 / 4, even = g % 4 * 8 + number % 4;
    const bool odd = g % 2, late = g >= 4;
    for_each_value(tile, [&](int i) {
      if (i % 4 >= 2) return;
      float a[2], b[2];
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        a[t] = __shfl_sync(~0u, odd ? sum[t][i + 2] : sum[t][i], even + 4 * late);
        b[t] = __shfl_sync(~0u, odd ? sum[t][i] : sum[t][i + 2], even + 4 * !late);
      }
#pragma unroll
      for (int t = 0; t < 2; ++t)
        set(sum[0][i + 2 * t], late ? b[t] : a[t]), set(sum[1][i + 2 * t], late ? a[t] : b[t]);
    });
  }

  __device__ __forceinline__ void store_both(const Tile& tile, const Accumulators& sum, void* to,
                                             int64_t stride) {
#pragma unroll
    for (int t = 0; t < 2; ++t)
      store<false>(tile, sum[t], to, stride, first_column(tile, t),
                   kSplitsK ? p.n : last_row(*this, t), false);
  }

  // Stores a box's values at the columns from `first` on, as far as `end`.
  template <bool Pairs>
  __device__ __forceinline__ void store(const Tile& tile, const float (&values)[S::kTokens / 2],
                                        void* to, int64_t stride, int first, int end,
                                        bool deinterleaved) {
    renumber();
    const int warp = thread() / 32, h = number / 8 % 2, r = thread() / 8, chunk = number % 8;
    const uint32_t subtiles = cute::cast_smem_ptr_to_uint(memory.subtiles[warpgroup]);
    const uint32_t written =
                       subtiles + swizzled(number % 32 / 16 * 8 + number % 8,
                                           16 * (deinterleaved ? 4 * h + warp : 2 * warp + h)),
                   read = subtiles + swizzled(r, Pairs ? chunk / 4 * 64 : chunk * 16);
    // K-permuted rows end in a whole 32 values, of which the last 16 may be zeros.
    const int own = first + (Pairs ? chunk / 4 * 32 : 8 * chunk),
              rows = own < end ? tile.rows - r : 0;
    uint16_t* out = static_cast<uint16_t*>(to) + (tile.out_row + r) * stride + first + 8 * chunk;
#pragma unroll
    for (int row = 0; row < S::kTokens; row += kRows) {
      if (row > 0 && row >= tile.rows) break;
      subtile ^= kSubtileBytes;
#pragma unroll
      for (int i = 0; i < 2 && row + 16 * i < S::kTokens; ++i) {
        uint32_t packed[4];
        round_pairs(values + row / 2 + 8 * i, packed, kIsHalf<T>);
        cute::SM90_U16x8_STSM_T::copy(packed[0], packed[1], packed[2], packed[3],
                                      *static_cast<cute::uint128_t*>(__cvta_shared_to_generic(
                                          written + subtile + i * 16 * 128)));
      }
      sync_threads<128>(1 + warpgroup);
      Words<4> chunks[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t offset = subtile + i * 16 * 128;
        if constexpr (Pairs) {
          chunks[i] = permuted_chunk(read + offset, chunk % 4, own + 16 < end);
        } else {
          chunks[i] = load_shared<Words<4>>(read + offset);
        }
      }
#pragma unroll
      for (int i = 0; i < 2; ++i, out += 16 * stride) store_if(row + 16 * i < rows, out, chunks[i]);
    }
  }

  // Chunk j of the 32 staged values from `from` on, K-permuted. Unless `whole`, only 16 exist.
  __device__ __forceinline__ static Words<4> permuted_chunk(uint32_t from, int j, bool whole) {
    return k_permuted_chunk(j, [&](int c, int word) {
      const auto two = load_shared<uint32_t>((from ^ 16 * c) + 4 * word);
      return c < 2 || whole ? two : 0;
    });
  }

  // Without a branch, which would keep the next subtile from starting.
  __device__ __forceinline__ void store_if(bool real, void* to, const Words<4>& w) const {
    if constexpr (kSplitsK) {
      asm volatile(
          "{.reg .pred p; setp.ne.u32 p, %0, 0;"
          "@p st.global.L2::cache_hint.v4.u32 [%1], {%2, %3, %4, %5}, %6;}" ::"r"(uint32_t{real}),
          "l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(this->out_hint()));
    } else {
      asm volatile(
          "{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5};}" ::"r"(
              uint32_t{real}),
          "l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
    }
  }

  int warpgroup;
  uint32_t subtile = 0, number = threadIdx.x;
};

}  // namespace gmg::sm90::gemm
