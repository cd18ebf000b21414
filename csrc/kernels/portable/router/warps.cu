// The router's GEMM without clusters. A block takes a few experts by a few tokens, and its warps
// split K. They load straight into mma.sync's fragments, many loads before the first use, and add
// their sums in a fixed order.
//
// With four tokens, mma's eight columns are those tokens at two places in K, and so are its rows.
// Only the products whose places agree count.

#include "kernels/routing.h"
#include "kernels/shared/device/array.cuh"
#include "kernels/shared/device/elements.cuh"
#include "kernels/shared/device/global_load.cuh"
#include "kernels/shared/device/mma.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/device/sentinel.cuh"

namespace gmg {
namespace {

template <class T, int Experts, int Tokens, int Warps, int Batch>
__global__ void __launch_bounds__(32 * Warps, 1) router_warps(const RouterProblem p) {
  constexpr int kFolds = Tokens == 4 ? 2 : 1, kRows = 8 / kFolds, kStep = 32 * kFolds;
  constexpr int kOfW = Experts / kRows, kOfX = Tokens / kRows, kRowTiles = ceil_div(kOfW, 2);
  __shared__ float sums[Warps * kFolds][Tokens][Experts + 1];
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
  const int fold = g / kRows, first_token = blockIdx.x * Tokens,
            first_expert = blockIdx.y * Experts;

  fill_sentinel(p.sentinel, blockIdx.y * blockDim.x + threadIdx.x, gridDim.y * blockDim.x);
  float sum[kRowTiles][kOfX][4] = {};
#pragma unroll 1
  for (int first = warp * kStep; first < p.k; first += Batch * Warps * kStep) {
    Words<4> w[Batch][2 * kRowTiles] = {}, x[Batch][kOfX];
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const int k = first + i * Warps * kStep + 32 * fold + 8 * c;
      const auto read = [&](const void* matrix, int row, int rows) {
        return load_chunk(static_cast<const T*>(matrix) + int64_t{row} * p.k + k,
                          row < rows && k < p.k);
      };
#pragma unroll
      for (int m = 0; m < kOfW; ++m)
        w[i][m] = read(p.weight, first_expert + m * kRows + g % kRows, p.experts);
#pragma unroll
      for (int n = 0; n < kOfX; ++n)
        x[i][n] = read(p.x, first_token + n * kRows + g % kRows, p.tokens);
    }
#pragma unroll
    for (int i = 0; i < 2 * Batch; ++i) {
#pragma unroll
      for (int j = 0; j < kRowTiles * kOfX; ++j) {
        const int m = j / kOfX, n = j % kOfX, at = i % 2 * 2;
        const Words<4>&top = w[i / 2][2 * m], &bottom = w[i / 2][2 * m + 1], &b = x[i / 2][n];
        mma<T>(sum[m][n], top[at], bottom[at], top[at + 1], bottom[at + 1], b[at], b[at + 1]);
      }
    }
  }

#pragma unroll
  for (int j = 0; j < 2 * kOfW * kOfX; ++j) {
    const int m = j / 2 / kOfX, n = j / 2 % kOfX, column = 2 * c + j % 2;
    if (column / kRows == fold)
      sums[warp * kFolds + fold][n * kRows + column % kRows][m * kRows + g % kRows] =
          sum[m / 2][n][m % 2 * 2 + j % 2];
  }
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < Tokens * Experts; i += 32 * Warps) {
    const int token = first_token + i / Experts, expert = first_expert + i % Experts;
    if (token >= p.tokens || expert >= p.experts) continue;
    float total = 0.f;
#pragma unroll
    for (const auto& part : sums) total += part[i / Experts][i % Experts];
    with_element_type<T>(p.out,
                         [&](auto* out) { out[int64_t{token} * p.experts + expert] = total; });
  }
}

template <int Experts, int Tokens, int Warps, int Batch>
RouterKernel kernel_of() {
  const auto launcher = [](const RouterKernel& kernel, const RouterProblem& p, Plan& plan) {
    const Blocks blocks(ceil_div(p.tokens, Tokens), ceil_div(p.experts, Experts));
    with_16_bit_type(p.dtype, [&]<class T>() {
      plan.add(kernel.name.c_str(), router_warps<T, Experts, Tokens, Warps, Batch>,
               {blocks, 32 * Warps}, p);
    });
  };
  return {{concat("router_warps_", Tokens, "x", Experts), Arch::kPortable, Tokens, Experts},
          INT32_MAX,
          0.2,
          launcher};
}

const Register<RouterKernel> registered{kernel_of<4, 4, 16, 7>(), kernel_of<8, 4, 16, 7>(),
                                        kernel_of<16, 8, 16, 7>(), kernel_of<32, 32, 8, 4>()};

}  // namespace
}  // namespace gmg
