// The gradient of one of an adapter's matrices, at the speed of reading the rows.
//
// A warp takes 64 columns of one expert, whose rows are mma.sync's k, through a pipeline of its
// own. Where that would leave too few warps, those of a block share out the rows instead.

#include "kernels/adapter.h"
#include "kernels/shared/device/array.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/device/vector.cuh"
#include "kernels/shared/formats/warp_tile.cuh"

namespace gmg {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps, kColumns = 64, kRows = 32, kStages = 3;

// A stage has the rows, their projections in chunks of eight of the rank, and their weights.
template <int Rank>
struct Stage {
  static constexpr int kProjected = kRows * 2 * kColumns, kWeights = kProjected + kRows * 2 * Rank,
                       kBytes = kWeights + kRows * 4, kOfBlock = kWarps * kStages * kBytes;
};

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

// sum[q][t][m] has the m-th 16 columns by the t-th eight of the q-th 16 of the rank.
template <class T, int Rank>
__device__ __forceinline__ void multiply(float (&sum)[Rank / 16][2][4][4], uint32_t stage,
                                         bool weighs) {
  const uint32_t lane = threadIdx.x % 32;
#pragma unroll
  for (int row = 0; row < kRows; row += 16) {
    Words<4> b[Rank / 16];
#pragma unroll
    for (int q = 0; q < Rank / 16; ++q) {
      b[q] = load_matrices<true>(stage + Stage<Rank>::kProjected +
                                 16 * ((2 * q + lane / 16) * kRows + row + lane % 16));
#pragma unroll
      for (int i = 0; i < 4 && weighs; ++i) {
        const auto weights = load_shared<float2>(stage + Stage<Rank>::kWeights +
                                                 4 * (row + i % 2 * 8 + lane % 4 * 2));
        const auto two = bit_cast<PairOf<T>>(b[q][i]);
        b[q][i] =
            bit_cast<uint32_t>(PairOf<T>{T(float(two.x) * weights.x), T(float(two.y) * weights.y)});
      }
    }
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const Words<4> a = load_matrices<true>(
          stage + chunk_offset<128>(row + lane / 16 * 8 + lane % 8, 2 * m + lane / 8 % 2));
#pragma unroll
      for (int i = 0; i < Rank / 8; ++i)
        mma<T>(sum[i / 2][i % 2][m], a[0], a[1], a[2], a[3], b[i / 2][i % 2 * 2],
               b[i / 2][i % 2 * 2 + 1]);
    }
  }
}

template <class T, int Rank, bool Whole>
__global__ void __launch_bounds__(kThreads, 3)
    adapter_gradient(const __grid_constant__ AdapterGradient p, int sharers) {
  extern __shared__ __align__(128) uint8_t shared[];
  static_assert(sizeof(Partial) <= Stage<Rank>::kOfBlock);
  const int parts = ceil_div(p.rank, Rank), first_j = blockIdx.x % parts * Rank,
            first_column = blockIdx.x / parts * (kColumns * kWarps / sharers), expert = blockIdx.y;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32,
            column = first_column + warp / sharers * kColumns + lane % 8 * kVector;
  const uint32_t pipeline = __cvta_generic_to_shared(shared) + warp * kStages * Stage<Rank>::kBytes,
                 step = kRows * sharers;
  if (!p.beside) grid_dependency_wait();
  launch_dependents();
  const uint32_t begin = (expert > 0 ? p.ends[expert - 1] : 0) + warp % sharers * kRows,
                 end = p.ends[expert];
  const auto line_of = [&](uint32_t row) { return p.x.token && row < end ? p.x.token[row] : row; };
  // Rows past the end become zeros. `line` is that of the lane's own row.
  const auto fetch = [&](uint32_t first, uint32_t line, uint32_t stage) {
    if (first >= end) return commit_copies();
#pragma unroll
    for (int row = lane / 8, i = 0; i < kRows / 4; ++i, row += 4) {
      const uint32_t to = stage + chunk_offset<128>(row, lane % 8);
      const auto* from = static_cast<const uint8_t*>(p.x.data) + 2 * int64_t{column} +
                         uint64_t{__shfl_sync(~0u, line, row)} * uint32_t(2 * p.x.stride);
      const int count = first + row < end ? min(p.width - column, kVector) : 0;
      Whole ? copy16(to, from, count > 0) : copy16_unaligned(to, from, 2 * count);
    }
    const bool real = first + lane < end;
    const T* projected =
        static_cast<const T*>(p.projected.data) + (first + lane) * p.projected.stride + first_j;
#pragma unroll
    for (int j = 0; j < Rank; j += 8)
      copy16(stage + Stage<Rank>::kProjected + 2 * kRows * j + 16 * lane, projected + j,
             real && first_j + j < p.rank);
    if (p.weight) copy4(stage + Stage<Rank>::kWeights + 4 * lane, p.weight + first + lane, real);
    commit_copies();
  };

  uint32_t lines[kStages];
#pragma unroll
  for (int i = 0; i < kStages; ++i) lines[i] = line_of(begin + i * step + lane);
#pragma unroll
  for (int i = 0; i < kStages - 1; ++i)
    fetch(begin + i * step, lines[i], pipeline + i * Stage<Rank>::kBytes);
  float sum[Rank / 16][2][4][4] = {};
#pragma unroll 1
  for (uint32_t first = begin, free = kStages - 1, next = lines[free]; first < end; first += step) {
    fetch(first + (kStages - 1) * step, next, pipeline + free * Stage<Rank>::kBytes);
    next = line_of(first + kStages * step + lane), free = free + 1 < kStages ? free + 1 : 0;
    wait_for_copies<kStages - 1>(kStages - 1), __syncwarp();
    multiply<T, Rank>(sum, pipeline + free * Stage<Rank>::kBytes, p.weight);
    __syncwarp();
  }

  auto& partial = *reinterpret_cast<Partial*>(shared);
#pragma unroll
  for (int q = 0; q < Rank / 16; ++q) {
    __syncthreads();
#pragma unroll
    for (int n = 0; n < 32; ++n) {
      const int t = n / 16, m = n / 4 % 4;
      partial[warp][8 * t + lane % 4 * 2 + n % 2][16 * m + n / 2 % 2 * 8 + lane / 4] =
          sum[q][t][m][n % 4];
    }
    __syncthreads();
    with_element_type<T>(p.out, [&](auto* out) {
      write(p, partial, sharers, first_j + 16 * q, first_column,
            out + int64_t{expert} * p.rank * p.width);
    });
  }
  // So that this kernel's end implies the previous one's.
  if (blockIdx.x + blockIdx.y == 0) grid_dependency_wait();
}

}  // namespace

void add_adapter_gradient(const AdapterGradient& p, Plan& plan) {
  if (!p.out.data || p.experts == 0 || p.width == 0) return;
  const bool whole = p.x.is_aligned(p.width), wide = whole && p.rank > 16;
  const int64_t parts = ceil_div(p.rank, wide ? 32 : 16),
                across = ceil_div(int64_t{p.width}, kColumns), resident = 3 * kWarps * plan.gpu.sms;
  int sharers = 1;
  while (sharers < kWarps && sharers * across * parts * p.experts < 2 * resident) sharers *= 2;
  const Grid grid{.blocks = Blocks(ceil_div(across * sharers, kWarps) * parts, p.experts),
                  .threads = kThreads,
                  .shared_bytes = wide ? Stage<32>::kOfBlock : Stage<16>::kOfBlock,
                  .pdl = true};
  with_16_bit_type(p.dtype, [&]<class T>() {
    plan.add("adapter_gradient",
             wide    ? adapter_gradient<T, 32, true>
             : whole ? adapter_gradient<T, 16, true>
                     : adapter_gradient<T, 16, false>,
             grid, p, sharers);
  });
}

}  // namespace gmg
