// The gradient of one of an adapter's matrices, at the speed of reading the rows.
//
// A warp takes 64 columns of one expert, whose rows are mma.sync's k. Where that would leave too
// few warps, the four of a block share out the rows instead. A lane loads eight adjacent columns of
// four rows, and pairs the rows up in registers.

#include "kernels/adapter.h"
#include "kernels/portable/adapter/stream.cuh"
#include "kernels/shared/device/array.cuh"
#include "kernels/shared/device/mma.cuh"
#include "kernels/shared/device/pdl.cuh"

namespace gmg {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps, kColumns = 8 * kVector;

// The low or the high values of two words.
__device__ __forceinline__ uint32_t paired(uint32_t first, uint32_t second, bool high) {
  return __byte_perm(first, second, high ? 0x7632 : 0x5410);
}

// Each warp's sums for 16 of the rank.
using Partial = float[kWarps][16][kColumns + 1];

// By a whole block: adds up each `sharers` warps' sums, and stores them.
template <class Out>
__device__ __forceinline__ void write(const AdapterGradient& p, const Partial& partial, int sharers,
                                      int first_j, int first_column, Out* out) {
  const int own_j = p.transposed ? threadIdx.x % 2 * kVector : threadIdx.x / 8,
            own_i = p.transposed ? threadIdx.x / 2 : threadIdx.x % 8 * kVector,
            step = p.transposed ? kColumns + 1 : 1;
  const int64_t j = first_j + own_j;
  int64_t i = first_column + own_i;
#pragma unroll 1
  for (int warp = 0; warp < kWarps && j < p.rank && i < p.width; i += kColumns) {
    float total[kVector] = {};
    do {
#pragma unroll
      for (int n = 0; n < kVector; ++n) total[n] += (&partial[warp][own_j][own_i])[n * step];
    } while (++warp & (sharers - 1));
    Vector<Out>::rounded(total).write(out + (p.transposed ? i * p.rank + j : j * p.width + i),
                                      p.transposed ? kVector : p.width - i);
  }
}

template <class T, int Rank, bool Whole>
__global__ void __launch_bounds__(kThreads, Rank == 16 && Whole ? 4 : 2)
    adapter_gradient(const __grid_constant__ AdapterGradient p, int sharers) {
  __shared__ Partial partial;
  const int parts = ceil_div(p.rank, Rank), first_j = blockIdx.x % parts * Rank,
            first_column = blockIdx.x / parts * (kColumns * kWarps / sharers), expert = blockIdx.y;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, c = lane % 4;
  const int column = first_column + warp / sharers * kColumns + kVector * g;
  launch_dependents();
  grid_dependency_wait();
  const uint32_t begin = expert > 0 ? p.ends[expert - 1] : 0, end = p.ends[expert];
  const auto line_of = [&](uint32_t row) { return p.x.token && row < end ? p.x.token[row] : row; };

  // sum[q][t][i] has columns 2i and 2i + 1 of the lane's, by the even or odd of 16 of the rank.
  float sum[Rank / 16][2][4][4] = {};
  uint32_t first = begin + warp % sharers * 32, next = line_of(first + lane);
#pragma unroll 1
  for (; first < end; first += 32 * sharers) {
    Words<4> x[8];
    uint32_t u[Rank / 16][8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t row = first + 4 * i + c;
      const T* from = static_cast<const T*>(p.x.data) + column +
                      uint64_t{__shfl_sync(~0u, next, 4 * i + c)} * uint32_t(p.x.stride);
      x[i] = stream_vector<Whole>(from, row < end ? p.width - column : 0);
      const T* projected =
          static_cast<const T*>(p.projected.data) + uint64_t{row} * uint32_t(p.projected.stride);
#pragma unroll
      for (int q = 0; q < Rank / 16; ++q) {
        const int j = first_j + 16 * q + 2 * g;
        u[q][i] = row < end && j < p.rank ? load<uint32_t>(projected + j) : 0;
      }
    }
    next = line_of(first + 32 * sharers + lane);
    if (p.weight) {
      const float own = first + lane < end ? p.weight[first + lane] : 0.f;
#pragma unroll
      for (int i = 0; i < Rank / 2; ++i) {
        const float weight = __shfl_sync(~0u, own, 4 * (i % 8) + c);
        const auto two = bit_cast<PairOf<T>>(u[i / 8][i % 8]);
        u[i / 8][i % 8] =
            bit_cast<uint32_t>(PairOf<T>{T(float(two.x) * weight), T(float(two.y) * weight)});
      }
    }
#pragma unroll
    for (int r = 0; r < 8; r += 4) {
#pragma unroll
      for (int n = 0; n < Rank / 2; ++n) {
        const int i = n / (Rank / 8), q = n / 2 % (Rank / 16), t = n % 2;
        mma<T>(sum[q][t][i], paired(x[r][i], x[r + 1][i], false),
               paired(x[r][i], x[r + 1][i], true), paired(x[r + 2][i], x[r + 3][i], false),
               paired(x[r + 2][i], x[r + 3][i], true), paired(u[q][r], u[q][r + 1], t),
               paired(u[q][r + 2], u[q][r + 3], t));
      }
    }
  }

#pragma unroll
  for (int q = 0; q < Rank / 16; ++q) {
    if (q > 0) __syncthreads();
#pragma unroll
    for (int n = 0; n < 32; ++n) {
      const int t = n / 16, i = n / 4 % 4;
      partial[warp][2 * (2 * c + n % 2) + t][kVector * g + 2 * i + n / 2 % 2] = sum[q][t][i][n % 4];
    }
    __syncthreads();
    with_element_type<T>(p.out, [&](auto* out) {
      write(p, partial, sharers, first_j + 16 * q, first_column,
            out + int64_t{expert} * p.rank * p.width);
    });
  }
}

}  // namespace

void add_adapter_gradient(const AdapterGradient& p, Plan& plan) {
  if (!p.out.data || p.experts == 0 || p.width == 0) return;
  const bool whole = p.x.is_aligned(p.width), wide = whole && p.rank > 16;
  const int64_t parts = ceil_div(p.rank, wide ? 32 : 16),
                across = ceil_div(int64_t{p.width}, kColumns), resident = 16 * plan.gpu.sms;
  int sharers = 1;
  while (sharers < kWarps && sharers * across * parts * p.experts < 3 * resident) sharers *= 2;
  const Blocks blocks(ceil_div(across * sharers, kWarps) * parts, p.experts);
  with_16_bit_type(p.dtype, [&]<class T>() {
    plan.add("adapter_gradient",
             wide    ? adapter_gradient<T, 32, true>
             : whole ? adapter_gradient<T, 16, true>
                     : adapter_gradient<T, 16, false>,
             {.blocks = blocks, .threads = kThreads, .pdl = true}, p, sharers);
  });
}

}  // namespace gmg
