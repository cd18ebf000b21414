// The main loop for quantised weights, which it dequantises exactly in registers, and for FP8 by
// FP8, where it widens both sides to FP16.
//
// A stage has 64 of k, of which lane c takes the c-th sixteen: one block of NVFP4. A warp
// multiplies 32 weight rows by all tokens, so each weight is dequantised once.
#pragma once

#include "kernels/portable/gemm/loader.cuh"
#include "kernels/shared/formats/fp8.cuh"
#include "kernels/shared/formats/fragment.cuh"

namespace gmg::portable {

// A thread copies the aligned words that hold one row's scales. Bytes past the row's end become
// zeros: the next row's could turn a zero into NaN.
template <class Format>
struct Fp4ScaleLoader {
  static constexpr int kPitch = 8, kBytes = kWeightRows * kPitch, kEach = 64 / Format::kGroupK;
  const uint8_t* from;
  int left;
  bool aligned;

  __device__ static int row_bytes(const Block& block) { return block.p.w.scale_groups.row_bytes; }

  __device__ __forceinline__ explicit Fp4ScaleLoader(const Block& block)
      : from(block.p.w.scale +
             (int64_t{block.tile.group} * block.p.n + block.source_in_w(threadIdx.x)) *
                 row_bytes(block)),
        left(row_bytes(block)),
        aligned(left % kEach == 0) {}

  __device__ __forceinline__ void load(uint32_t to, bool wanted) {
    const int before = reinterpret_cast<uintptr_t>(from) % 4, all = before + left;
    to += threadIdx.x * kPitch;
    if (wanted) copy4_partial(to, from - before, all);
    if (wanted && !aligned) copy4_partial(to + 4, from - before + 4, all - 4);
    from += kEach, left -= kEach;
  }
};

// Likewise for float scales.
template <class Format>
struct FloatScaleLoader {
  static constexpr int kPitch = 16, kBytes = kWeightRows * kPitch;
  const Operand& w;
  const uint8_t* row;
  uint32_t k = 0;

  __device__ __forceinline__ explicit FloatScaleLoader(const Block& block)
      : w(block.p.w),
        row(w.scale + (int64_t{block.tile.group} * w.rows + block.source_in_w(threadIdx.x)) *
                          w.scale_groups.row_bytes) {}

  __device__ __forceinline__ void load(uint32_t to, bool wanted) {
    if (wanted) Format::copy_groups(w, to + threadIdx.x * kPitch, row, true, k, 64);
    k += 64;
  }
};

// One FP32 scale for each eight weight rows, and then one for each token.
struct Fp8ScaleLoader {
  static constexpr int kOfX = 4 * kWeightRows / 8, kBytes = kOfX + 4 * kTokens;
  const GemmProblem& p;
  const float* from = nullptr;
  bool odd = false;  // two stages share their scales

  __device__ __forceinline__ explicit Fp8ScaleLoader(const Block& block) : p(block.p) {
    if (const int token = threadIdx.x - kOfX / 4; token < 0) {
      if (p.w.scale)
        from = p.w.block_scale(block.tile.group, block.source_in_w(8 * threadIdx.x), 0);
    } else if (p.x.scale && token < block.tile.rows) {
      from = p.x.block_scales() + (block.tile.out_row + token) * p.x.scale_row_stride;
    }
  }

  __device__ __forceinline__ void load(uint32_t to, bool wanted) {
    if (wanted && from) copy4(to + 4 * threadIdx.x, from, true);
    if (odd && from) from += (threadIdx.x < kOfX / 4 ? p.w : p.x).scale_k_stride;
    odd = !odd;
  }
};

// `E` is x's type.
template <class E, WeightFormat F>
struct DequantMainloop {
  using Element = E;
  static constexpr bool kFp8X = sizeof(E) == 1, kFourBit = F::kBits == 4;
  using T = std::conditional_t<kFp8X, __half, E>;
  using Format = F;
  static constexpr int kRowTiles = 2, kTokenTiles = 16, kStageK = 64, kMinWidth = 32;
  // Widening x takes registers, and so do zero points in FP16.
  static constexpr int kMaxWidth = kFp8X || (F::kFloatScales && kIsHalf<T>) ? 96 : kTokens;

  using Accumulators = float[kRowTiles][kTokenTiles][4];
  using W = Lines<kFourBit ? 4 : 8, kWeightRows, kStageK, true>;
  using ScaleLoader =
      std::conditional_t<F::kFloatScales, FloatScaleLoader<F>,
                         std::conditional_t<kFourBit, Fp4ScaleLoader<F>, Fp8ScaleLoader>>;
  static constexpr int kScalesAt = W::kBytes, kXAt = kScalesAt + ScaleLoader::kBytes;

  __device__ static int first_row() { return Block::warp() * 32; }
  __device__ static int first_token() { return 0; }

  template <int Width>
  struct Stage {
    using X = Lines<8 * sizeof(E), Width, kStageK, true, kFp8X ? 0 : 1>;
    static constexpr int kXAt = DequantMainloop::kXAt, kBytes = kXAt + X::kBytes;

    Loader<W, true, kFp8X, !kFp8X> w;
    Loader<X, false, kFp8X> x;
    ScaleLoader scales;

    __device__ __forceinline__ void load_scales(uint32_t stage, bool wanted) {
      scales.load(stage + kScalesAt, wanted);
    }
  };

  // Eight values of FP8, in the order of k.
  __device__ __forceinline__ static e2m1::Pairs widen(uint32_t low, uint32_t high) {
    return {{Fp8::widen<T, 0>(low), Fp8::widen<T, 1>(low), Fp8::widen<T, 0>(high),
             Fp8::widen<T, 1>(high)}};
  }

  // Waits for a stage, and dequantises the warp's weights, which it has copied itself. The two
  // warps of a scheduler meet the block's barrier on different sides of that, so that one keeps the
  // tensor cores busy while the other dequantises. `finish` holds the values before the barrier.
  // FP8 by FP8 has no registers to spare for this.
  template <class Pipeline, class Dequantize>
  __device__ __forceinline__ static void start_stage(const Pipeline& pipeline, bool late,
                                                     Dequantize dequantize) {
    pipeline.wait_for_own();
    if (late) {
      __syncwarp();
      dequantize([](e2m1::Pairs& values) {
#pragma unroll
        for (uint32_t& pair : values.pair) asm volatile("" : "+r"(pair));
      });
      __barrier_sync(0);
    } else {
      kFp8X ? __syncthreads() : __barrier_sync(0);
      dequantize([](e2m1::Pairs&) {});
    }
  }

  // `scale_at` is where this lane's scale lies among those that were copied for its rows.
  template <int Width>
  __device__ __forceinline__ static void multiply_four_bit(Pipeline<Stage<Width>>& pipeline,
                                                           const ScaleGroups& groups,
                                                           uint32_t scale_at, bool late,
                                                           Accumulators& sum) {
    const uint32_t stage = pipeline.stage;
    const uint32_t g = lane_id() / 4, c = lane_id() % 4, row = first_row() + g;
    Words<2> codes[4];
    RunScales<T, F, 4> scales;
    e2m1::Pairs a[4];
    const auto dequantize = [&](int r, int half) {
      // A warp has four times as many values of x as of w, so here it is the weights that move.
      a[r] = in_order(Format::dequantize(codes[r][half], scales.own[r]));
    };
    start_stage(pipeline, late, [&](auto finish) {
      scales.read(  // row r is g + 8r
          groups,
          [&](int r) { return stage + kScalesAt + (row + 8 * r) * ScaleLoader::kPitch + scale_at; },
          [&](int r) {
            codes[r] = load_shared<Words<2>>(stage + (row + 8 * r) * W::kPitch + 8 * c);
          });
#pragma unroll
      for (int r = 0; r < 4; ++r) dequantize(r, 0), finish(a[r]);
    });
    // x is read two steps ahead, since a load cannot pass a copy.
    constexpr int kTiles = Width / 8;
    const auto read_x = [&](int step) {
      return load_shared<uint4>(stage + kXAt + Stage<Width>::X::offset(g, 2 * c + step / kTiles) +
                                step % kTiles * 8 * 128);
    };
    uint4 ahead[] = {read_x(0), read_x(1)};
#pragma unroll
    for (int step = 0; step < 2 * kTiles; ++step) {
#pragma unroll
      for (int r = 0; r < 4 && step == kTiles; ++r) dequantize(r, 1);
      const e2m1::Pairs x = bit_cast<e2m1::Pairs>(ahead[step % 2]);
      if (step + 2 < 2 * kTiles) ahead[step % 2] = read_x(step + 2);
      pipeline.refill(step, 2 * kTiles * 3 / 4);
      mma_pairs<T>(sum[0][step % kTiles], a[0], a[1], x);
      mma_pairs<T>(sum[1][step % kTiles], a[2], a[3], x);
    }
  }

  // Block scales apply to each stage's FP32 sums.
  template <int Width>
  __device__ __forceinline__ static void multiply_fp8(Pipeline<Stage<Width>>& pipeline, bool scaled,
                                                      bool late, Accumulators& sum) {
    const uint32_t stage = pipeline.stage;
    using X = typename Stage<Width>::X;
    const uint32_t g = lane_id() / 4, c = lane_id() % 4;
    e2m1::Pairs a[4][2];
    start_stage(pipeline, late, [&](auto finish) {
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const auto w =
            load_shared<Words<4>>(stage + (first_row() + g + 8 * r) * W::kPitch + 16 * c);
        a[r][0] = widen(w[0], w[1]), a[r][1] = widen(w[2], w[3]);
        finish(a[r][0]), finish(a[r][1]);
      }
    });
    const float4 of_w =
        scaled ? load_shared<float4>(stage + kScalesAt + first_row() / 2) : float4{1, 1, 1, 1};
    const float scales[] = {of_w.x, of_w.y, of_w.z, of_w.w};
    // x is read a step ahead, since a load cannot pass a copy.
    Words<4> ahead[sizeof(E)];
    const auto read_x = [&](int n) {
#pragma unroll
      for (int i = 0; i < sizeof(E); ++i)
        ahead[i] = load_shared<Words<4>>(stage + kXAt + n * 8 * X::kPitch +
                                         X::offset(g, sizeof(E) * c + i));
    };
    read_x(0);
#pragma unroll
    for (int n = 0; n < Width / 8; ++n) {
      e2m1::Pairs x[2];
      float2 of_x{1, 1};
      if constexpr (kFp8X) {
        x[0] = widen(ahead[0][0], ahead[0][1]), x[1] = widen(ahead[0][2], ahead[0][3]);
        if (scaled)
          of_x = load_shared<float2>(stage + kScalesAt + ScaleLoader::kOfX + 32 * n + 8 * c);
      } else {
        x[0] = bit_cast<e2m1::Pairs>(ahead[0]), x[1] = bit_cast<e2m1::Pairs>(ahead[1]);
      }
      if (n + 1 < Width / 8) read_x(n + 1);
      pipeline.refill(n, Width / 8 * 3 / 4);
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        float product[4] = {};
        mma_pairs<T>(product, a[2 * m][0], a[2 * m + 1][0], x[0]);
        mma_pairs<T>(product, a[2 * m][1], a[2 * m + 1][1], x[1]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          // With scales for x, a block of w has all of the warp's rows.
          const float scale = kFp8X ? scales[0] * (i % 2 ? of_x.y : of_x.x) : scales[2 * m + i / 2];
          sum[m][n][i] = fmaf(product[i], scale, sum[m][n][i]);
        }
      }
    }
  }

  template <int Width>
  __device__ __forceinline__ static void run(const Block& block, Accumulators& sum) {
    using S = Stage<Width>;
    S loaders{decltype(S::w)(block), decltype(S::x)(block), ScaleLoader(block)};
    Pipeline<S> pipeline(block, kStageK, loaders);
    const ScaleGroups& groups = block.p.w.scale_groups;
    // To save a register, its low bits hold how far into a word the lane's rows of scales start.
    [[maybe_unused]] uint32_t k =
        (uint32_t(block.tile.group) * block.p.n + lane_id() / 4) * groups.row_bytes % 4;
    const bool late = !kFp8X && __shfl_sync(~0u, Block::warp(), 0) >= 4;
#pragma unroll 1
    do {
      if constexpr (kFourBit) {
        multiply_four_bit<Width>(
            pipeline, groups,
            (k + F::scale_byte(groups, k)) % 4 + F::scale_byte(groups, lane_id() % 4 * 16), late,
            sum);
        k += kStageK;
      } else {
        multiply_fp8<Width>(pipeline, block.p.w.scale, late, sum);
      }
      pipeline.finish_refill();
    } while (pipeline.advance());
  }

  __device__ __forceinline__ static void multiply(const Block& block, Accumulators& sum) {
    const int rows = block.tile.rows;
    rows > 64 ? run<kMaxWidth>(block, sum) : rows > 32 ? run<64>(block, sum) : run<32>(block, sum);
  }
};

}  // namespace gmg::portable
