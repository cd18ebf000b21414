// The main loop for 16-bit operands, each with either axis contiguous. All orders sum alike.
//
// A stage has 32 of k. A warp multiplies 64 weight rows by 32 of each 64 tokens, and loads the next
// step's fragments while it does.
#pragma once

#include "kernels/portable/gemm/loader.cuh"
#include "kernels/shared/formats/dense.cuh"

namespace gmg::portable {

template <class T>
struct DenseMainloop {
  using Element = T;
  using Format = Dense;
  static constexpr int kRowTiles = 4, kTokenTiles = 8, kStageK = 32, kMinWidth = 64,
                       kMaxWidth = kTokens;
  using Accumulators = float[kRowTiles][kTokenTiles][4];

  __device__ static int first_row() { return Block::warp() % 4 * 64; }
  __device__ static int first_token() { return Block::warp() / 4 * 32; }

  template <int Rows, bool KMajor>
  using LinesOf = Lines<16, Rows, kStageK, KMajor, KMajor ? 3 : 7, KMajor ? 1 : 0>;

  template <int Width, bool WMajorK, bool XMajorK>
  struct Stage {
    using W = LinesOf<kWeightRows, WMajorK>;
    using X = LinesOf<Width, XMajorK>;
    static constexpr int kXAt = W::kBytes, kBytes = kXAt + X::kBytes, kPairs = Width / 32;

    Loader<W, true, true> w;
    Loader<X, false, true> x;

    __device__ static void load_scales(uint32_t, bool) {}

    // For 16 of k: mma's A for each 16 rows, and B for each two tiles of tokens.
    struct Fragments {
      Words<4> a[kRowTiles], b[kPairs];

      __device__ __forceinline__ void read(uint32_t stage, int step) {
        const uint32_t lane = lane_id(), spread = lane / 16 * 8 + lane % 8;
        const uint32_t own_w = WMajorK ? W::offset(first_row() + lane % 16, lane / 16)
                                       : W::offset(spread, first_row() / 8 + lane / 8 % 2),
                       own_x = XMajorK ? X::offset(first_token() + spread, lane / 8 % 2)
                                       : X::offset(lane % 16, first_token() / 8 + lane / 16);
#pragma unroll
        for (int m = 0; m < kRowTiles; ++m) {
          a[m] = load_matrices<!WMajorK>(stage + (own_w ^ 32 * (WMajorK ? step : m)) +
                                         16 * W::kPitch * (WMajorK ? m : step));
        }
#pragma unroll
        for (int n = 0; n < kPairs; ++n) {
          b[n] = load_matrices<!XMajorK>(
              stage + W::kBytes +
              (XMajorK ? (own_x ^ 32 * step) + (n / 2 * 64 + n % 2 * 16) * X::kPitch
                       : (own_x ^ 32 * (n % 2)) + n / 2 * 128 + 16 * step * X::kPitch));
        }
      }

      // Calls between(part, parts) after each four products.
      template <class Between>
      __device__ __forceinline__ void multiply(Accumulators& sum, Between between) const {
#pragma unroll
        for (int i = 0; i < kRowTiles * 2 * kPairs; ++i) {
          const int m = i / (2 * kPairs), n = i % (2 * kPairs);
          mma<T>(sum[m][n], a[m][0], a[m][1], a[m][2], a[m][3], b[n / 2][n % 2 * 2],
                 b[n / 2][n % 2 * 2 + 1]);
          if (i % 4 == 3) between(i / 4, 2 * kPairs);
        }
      }
    };
  };

  template <class S>
  __device__ __forceinline__ static void run(const Block& block, Accumulators& sum) {
    S loaders{decltype(S::w)(block), decltype(S::x)(block)};
    Pipeline<S> pipeline(block, kStageK, loaders);
    typename S::Fragments even, odd;
    pipeline.wait();
    even.read(pipeline.stage, 0);
    bool more;
#pragma unroll 1
    do {
      odd.read(pipeline.stage, 1);
      even.multiply(sum, [&](int part, int parts) { pipeline.refill(part, parts); });
      pipeline.finish_refill();
      pipeline.wait();
      more = pipeline.advance();
      even.read(pipeline.stage, 0);  // after the last stage, for nothing
      odd.multiply(sum, [](int, int) {});
    } while (more);
  }

  template <bool WMajorK>
  __device__ __forceinline__ static void multiply_by(const Block& block, Accumulators& sum) {
    if (!block.p.x.k_major) return run<Stage<128, WMajorK, false>>(block, sum);
    block.tile.rows > 64 ? run<Stage<128, WMajorK, true>>(block, sum)
                         : run<Stage<64, WMajorK, true>>(block, sum);
  }

  __device__ __forceinline__ static void multiply(const Block& block, Accumulators& sum) {
    block.p.w.k_major ? multiply_by<true>(block, sum) : multiply_by<false>(block, sum);
  }
};

}  // namespace gmg::portable
