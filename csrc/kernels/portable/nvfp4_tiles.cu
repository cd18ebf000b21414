// The NVFP4 tile GEMM on mma.sync; kernels/nvfp4_tiles.h says what it computes.
//
// A block takes one tile of tokens by 16 weight rows for each warp, and steps through K by 256.
// Both sides are dequantised exactly to FP16, and are packed alike, so their orders of k agree. The
// warps share the dequantising of the tokens, which they leave in shared memory as mma's A
// fragments. Each dequantises its own weights in registers. A step's codes are fetched during the
// step before.

#include "kernels/nvfp4_layout.h"
#include "kernels/nvfp4_tiles.h"
#include "kernels/shared/device/global_load.cuh"
#include "kernels/shared/device/mma.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/formats/e2m1.cuh"

namespace gmg {
namespace {

constexpr int kWarps = 8, kWeightRows = 16 * kWarps, kStepK = 256;

// 32 values of a row, with their two scales.
struct Codes {
  Words<4> codes;
  uint32_t scales;

  __device__ __forceinline__ static Codes fetch(const uint8_t* codes, const uint8_t* scales,
                                                int row, int k, int row_k, bool real) {
    real &= k < row_k;
    return {load_chunk(codes + (int64_t{row} * row_k + k) / 2, real),
            load_ahead<uint16_t>(
                scales + nvfp4::scale_offset(row, k / nvfp4::kBlock, row_k / nvfp4::kAtomK), real)};
  }

  __device__ __forceinline__ e2m1::Pairs dequantize(int word) const {
    return e2m1::dequantize(codes[word], e2m1::scale_at(scales, word / 2));
  }
};

template <int Tokens>
__global__ void __launch_bounds__(32 * kWarps, 2)
    nvfp4_tiles(const __grid_constant__ TileProblem p) {
  constexpr int kTiles = Tokens / 16;
  __shared__ Words<4> fragments[2][kTiles][8][32];  // by 128 of k, tile, 16 of k and lane
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, c = lane % 4;
  const uint32_t n_blocks = ceil_div(p.n, kWeightRows), tile = blockIdx.x / n_blocks;
  const int first_n = blockIdx.x % n_blocks * kWeightRows + 16 * warp, expert = p.tile_expert[tile];
  const bool skipped = !in_range(expert, p.experts), dequantizes_x = warp < 2 * kTiles;
  if (skipped && !p.zero_skipped) return;

  Codes x[2], w[2][2];
  const auto fetch = [&](int k) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      x[i] = Codes::fetch(p.input, p.input_scale, tile * Tokens + warp / 2 * 16 + 8 * i + g,
                          k + warp % 2 * 128 + 32 * c, p.k, dequantizes_x);
      // With these rows as the columns of two tiles, a lane gets four adjacent results.
      const int n = first_n + g / 2 * 4 + 2 * i + g % 2;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        w[half][i] = Codes::fetch(p.weight + expert * p.weight_stride,
                                  p.weight_scale + expert * p.weight_scale_stride, n,
                                  k + 128 * half + 32 * c, p.k, n < p.n);
      }
    }
  };

  float sum[kTiles][2][4] = {};
  if (!skipped) fetch(0);
#pragma unroll 1
  for (int k = 0; k < p.k && !skipped; k += kStepK) {
    __syncthreads();
#pragma unroll
    for (int word = 0; word < 4 && dequantizes_x; ++word) {
      const e2m1::Pairs top = x[0].dequantize(word), bottom = x[1].dequantize(word);
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        fragments[warp % 2][warp / 2][2 * word + j / 2][lane] = {
            top.pair[j], bottom.pair[j], top.pair[j + 1], bottom.pair[j + 1]};
      }
    }
    const Codes own[2][2] = {{w[0][0], w[0][1]}, {w[1][0], w[1][1]}};
    fetch(k + kStepK);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i / 4, word = i % 4;
      const e2m1::Pairs b[] = {own[half][0].dequantize(word), own[half][1].dequantize(word)};
#pragma unroll
      for (int j = 0; j < 2 * kTiles; ++j) {
        const int m = j % kTiles, pair = j / kTiles * 2;
        const Words<4> a = fragments[half][m][2 * word + pair / 2][lane];
#pragma unroll
        for (int n = 0; n < 2; ++n)
          mma<__half>(sum[m][n], a[0], a[1], a[2], a[3], b[n].pair[pair], b[n].pair[pair + 1]);
      }
    }
  }

  if (first_n + 4 * c >= p.n) return;
  const float alpha = skipped ? 0.f : p.alpha[expert];
#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    const auto two = [&](const float (&four)[4]) {
      constexpr float kFactor = e2m1::kHalfFactor * e2m1::kHalfFactor;
      return bit_cast<uint32_t>(__floats2bfloat162_rn(four[i % 2 * 2] * kFactor * alpha,
                                                      four[i % 2 * 2 + 1] * kFactor * alpha));
    };
    store(p.out + (int64_t{tile} * Tokens + 8 * i + g) * p.n + first_n + 4 * c,
          uint2{two(sum[i / 2][0]), two(sum[i / 2][1])});
  }
}

template <int Tokens>
TileKernel kernel_of() {
  const auto launcher = [](const TileKernel& kernel, const TileProblem& p, Plan& plan) {
    plan.add(kernel.name.c_str(), nvfp4_tiles<Tokens>,
             {p.tiles * ceil_div(p.n, kWeightRows), 32 * kWarps}, p);
  };
  return {
      {concat("tiles_portable_", Tokens, "x", kWeightRows), Arch::kPortable, Tokens, kWeightRows},
      1,
      launcher};
}

const Register<TileKernel> registered{kernel_of<16>(), kernel_of<64>()};

}  // namespace
}  // namespace gmg
