// The router's GEMM without clusters. A block takes a few experts by a few tokens, and its warps
// split K. They load straight into mma.sync's fragments, many loads before the first use, and add
// their sums in a fixed order.
//
// With four tokens, mma's eight columns are those tokens at two places in K, and so are its rows.
// Only the products whose places agree count.
//
// An FP32 weight is the exact sum of three values of BF16, and an FP16 activation that of two. The
// tensor cores multiply every such piece.

#include "kernels/routing.h"
#include "kernels/shared/device/array.cuh"
#include "kernels/shared/device/elements.cuh"
#include "kernels/shared/device/global_load.cuh"
#include "kernels/shared/device/mma.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/device/sentinel.cuh"
#include "kernels/shared/device/vector.cuh"

namespace gmg {
namespace {

// Eight values of a row.
template <class V>
struct Chunk {
  Words<4> raw[sizeof(V) / 2];

  static constexpr int kPieces = sizeof(V) == 4 ? 3 : 1 + kIsHalf<V>;

  __device__ __forceinline__ static Chunk read(const V* from, bool real) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < sizeof(V) / 2; ++i) chunk.raw[i] = load_chunk(from + 4 * i, real);
    return chunk;
  }

  // The largest first.
  __device__ __forceinline__ void split(Words<4> (&pieces)[kPieces]) const {
    const auto values = bit_cast<Vector<V>>(*this);
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      float low = values[2 * pair], high = values[2 * pair + 1];
#pragma unroll
      for (Words<4>& piece : pieces) {
        piece[pair] = kPieces == 1
                          ? raw[0][pair]
                          : __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
        low -= __uint_as_float(piece[pair] << 16),
            high -= __uint_as_float(piece[pair] & 0xFFFF0000);
      }
    }
  }
};

template <class T>
__device__ __forceinline__ void multiply_half(float (&sum)[4], const Words<4>& top,
                                              const Words<4>& bottom, const Words<4>& x, int half) {
  const int at = 2 * half;
  mma<T>(sum, top[at], bottom[at], top[at + 1], bottom[at + 1], x[at], x[at + 1]);
}

// The tensor cores truncate their sums, so those of the pieces start afresh, with the smallest.
template <class T>
__device__ __forceinline__ void multiply_pieces(float (&sum)[4], const Chunk<float>& top,
                                                const Chunk<float>& bottom, const Chunk<T>& x) {
  Words<4> a[2][Chunk<float>::kPieces], b[Chunk<T>::kPieces];
  top.split(a[0]), bottom.split(a[1]), x.split(b);
  float part[4] = {};
#pragma unroll
  for (int i = Chunk<float>::kPieces - 1; i >= 0; --i) {
#pragma unroll
    for (int j = 2 * Chunk<T>::kPieces - 1; j >= 0; --j)
      multiply_half<__nv_bfloat16>(part, a[0][i], a[1][i], b[j / 2], j % 2);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) sum[i] += part[i];
}

template <class T, class W, int Experts, int Tokens, int Warps, int Batch>
__global__ void __launch_bounds__(32 * Warps, 1) router_warps(const RouterProblem p) {
  constexpr int kFolds = Tokens == 4 ? 2 : 1, kRows = 8 / kFolds, kStep = 32 * kFolds;
  constexpr int kOfW = Experts / kRows, kOfX = Tokens / kRows, kRowTiles = ceil_div(kOfW, 2);
  __shared__ float sums[Warps * kFolds][Tokens][Experts + 1];
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
  const int fold = g / kRows, first_token = blockIdx.x * Tokens,
            first_expert = blockIdx.y * Experts;

  launch_dependents();
  fill_sentinel(p.sentinel, blockIdx.y * blockDim.x + threadIdx.x, gridDim.y * blockDim.x);
  float sum[kRowTiles][kOfX][4] = {};
#pragma unroll 1
  for (int first = warp * kStep; first < p.k; first += Batch * Warps * kStep) {
    Chunk<W> w[Batch][2 * kRowTiles] = {};
    Chunk<T> x[Batch][kOfX];
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const int k = first + i * Warps * kStep + 32 * fold + 8 * c;
      const auto read = [&]<class V>(const V* matrix, int row, int rows) {
        return Chunk<V>::read(matrix + int64_t{row} * p.k + k, row < rows && k < p.k);
      };
#pragma unroll
      for (int m = 0; m < kOfW; ++m)
        w[i][m] =
            read(static_cast<const W*>(p.weight), first_expert + m * kRows + g % kRows, p.experts);
#pragma unroll
      for (int n = 0; n < kOfX; ++n)
        x[i][n] = read(static_cast<const T*>(p.x), first_token + n * kRows + g % kRows, p.tokens);
    }
#pragma unroll
    for (int i = 0; i < 2 * Batch; ++i) {
#pragma unroll
      for (int j = 0; j < kRowTiles * kOfX; ++j) {
        const int m = j / kOfX, n = j % kOfX;
        const Chunk<W>&top = w[i / 2][2 * m], &bottom = w[i / 2][2 * m + 1];
        if constexpr (sizeof(W) == 2) {
          multiply_half<T>(sum[m][n], top.raw[0], bottom.raw[0], x[i / 2][n].raw[0], i % 2);
        } else if (i % 2 == 0) {
          multiply_pieces(sum[m][n], top, bottom, x[i / 2][n]);
        }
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

// The order of the sums depends on the number of warps alone, so those with eight agree.
template <int Experts, int Tokens, int Warps, int Batch, bool Fp32 = false>
RouterKernel kernel_of() {
  const auto launcher = [](const RouterKernel& kernel, const RouterProblem& p, Plan& plan) {
    const Blocks blocks(ceil_div(p.tokens, Tokens), ceil_div(p.experts, Experts));
    with_16_bit_type(p.dtype, [&]<class T>() {
      plan.add(kernel.name.c_str(),
               router_warps<T, std::conditional_t<Fp32, float, T>, Experts, Tokens, Warps, Batch>,
               {blocks, 32 * Warps}, p);
    });
  };
  return {{concat("router_warps_", Fp32 ? "fp32_" : "", Tokens, "x", Experts),
           Fp32 ? Arch::kAny : Arch::kPortable, Tokens, Experts},
          INT32_MAX,
          Fp32 && Tokens > 8 ? 12 : 0.2,
          launcher,
          Fp32,
          Warps == 8};
}

const Register<RouterKernel> registered{
    kernel_of<4, 4, 16, 7>(),  kernel_of<8, 4, 16, 7>(),       kernel_of<16, 8, 16, 7>(),
    kernel_of<32, 32, 8, 4>(), kernel_of<8, 8, 8, 10, true>(), kernel_of<32, 32, 8, 2, true>()};

}  // namespace
}  // namespace gmg
