// Projects sorted rows to an adapter's rank, at the speed of reading them.
//
// A block takes 64 rows of one expert, and its warps share out k. The rows go straight from global
// memory into mma.sync's A: a lane loads eight adjacent values, and has the same k of the adapter.

#include "kernels/adapter.h"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/device/vector.cuh"
#include "kernels/shared/formats/fragment.cuh"

namespace gmg {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps, kRows = 64;

struct Tile {
  int expert, first, rows;
};

// An expert's tiles are numbered from begin / kRows + expert on, which needs no scan.
__device__ __forceinline__ Tile find_tile(const Projection& p, int number) {
  __shared__ Tile found;
  if (threadIdx.x == 0) found.rows = 0;
  __syncthreads();
  for (int expert = threadIdx.x; expert < p.a.groups; expert += kThreads) {
    const int begin = expert > 0 ? p.ends[expert - 1] : 0, rows = p.ends[expert] - begin,
              index = number - begin / kRows - expert;
    if (in_range(index, ceil_div(uint32_t(rows), kRows)))
      found = {expert, begin + kRows * index, min(rows - kRows * index, kRows)};
  }
  __syncthreads();
  return found;
}

// The adapter's rows j and j + 1, at the eight values that x has from `k` on.
template <class T, bool Whole>
__device__ __forceinline__ void fetch_adapter(const Projection& p, const uint8_t* a, int j, int k,
                                              Words<4> (&rows)[2]) {
  const int end = j < p.a.rows ? p.a.k : 0;
  if (!p.a.k_major) {
    uint32_t both[kVector];
    const uint8_t* from = a + k * p.a.k_stride + 2 * j;
#pragma unroll
    for (int i = 0; i < kVector; ++i, from += 2 * p.a.rows)
      both[i] = k + (Whole ? 0 : i) < end ? load<uint32_t>(from) : 0;
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      rows[i % 2][i / 2] = __byte_perm(both[i & ~1], both[i | 1], i % 2 ? 0x7632 : 0x5410);
    return;
  }
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    const T* row = reinterpret_cast<const T*>(a + (j + t) * p.a.row_stride);
    if (Whole && p.x.permuted) {
      rows[t] = k_permuted_chunk(k / 8 % 4, [&](int c, int word) {
        const int at = (k & ~31) + 8 * c + 2 * word;
        return at < end ? load<uint32_t>(row + at) : 0;
      });
    } else {
      rows[t] = bit_cast<Words<4>>(Vector<T>::template read<Whole>(row + k, end - k));
    }
  }
}

// Of each 16 of the rank, the two tiles of mma's columns take the even ones and the odd ones.
template <class T, int Rank, bool Whole>
__global__ void __launch_bounds__(kThreads, Whole&& Rank == 16 ? 2 : 1)
    project_rows(const __grid_constant__ Projection p) {
  __shared__ Words<4> partial[kWarps][kThreads];
  const int parts = ceil_div(p.a.rows, Rank), first_j = blockIdx.x % parts * Rank;
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
  launch_dependents();
  grid_dependency_wait();
  // The last rows come first, since L2 still holds them.
  const Tile tile = find_tile(p, (gridDim.x - 1 - blockIdx.x) / parts);
  if (tile.rows == 0) return;

  uint32_t lines[kRows / 8];
#pragma unroll
  for (int i = 0; i < kRows / 8; ++i) {
    const int row = tile.first + min(8 * i + g, tile.rows - 1);
    lines[i] = p.x.token ? p.x.token[row] : row;
  }
  const uint8_t* a = p.a.data + tile.expert * p.a.group_stride;
  const int end = p.x.permuted ? round_up(p.a.k, 32) : p.a.k;
  float sum[Rank / 16][kRows / 16][2][4] = {};
#pragma unroll Rank / 16
  for (int k = 32 * warp + 8 * c; k - 8 * c < end; k += 32 * kWarps) {
    Words<4> x[kRows / 8];
    // Keeps the compiler from holding every address in registers.
    int j = first_j + 2 * g;
    asm volatile("" : "+r"(j), "+r"(k));
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
      const T* from =
          static_cast<const T*>(p.x.data) + k + uint64_t{lines[i]} * uint32_t(p.x.stride);
      x[i] = bit_cast<Words<4>>(
          Vector<T>::template read<Whole>(from, 8 * i < tile.rows ? end - k : 0));
    }
#pragma unroll
    for (int q = 0; q < Rank / 16; ++q) {
      Words<4> b[2];
      fetch_adapter<T, Whole>(p, a, j + 16 * q, k, b);
#pragma unroll
      for (int i = 0; i < kRows / 4; ++i) {
        const int word = i / 8 * 2, m = i / 2 % 4, t = i % 2;
        mma<T>(sum[q][m][t], x[2 * m][word], x[2 * m + 1][word], x[2 * m][word + 1],
               x[2 * m + 1][word + 1], b[t][word], b[t][word + 1]);
      }
    }
  }

  // Warp 2m + t adds up everyone's sum[q][m][t].
#pragma unroll
  for (int q = 0; q < Rank / 16; ++q) {
    if (q > 0) __syncthreads();
#pragma unroll
    for (int i = 0; i < kWarps; ++i)
      partial[warp][32 * i + threadIdx.x % 32] = bit_cast<Words<4>>(sum[q][i / 2][i % 2]);
    __syncthreads();
    float total[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kWarps; ++i)
      total[i % 4] += __uint_as_float(partial[i / 4][threadIdx.x][i % 4]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = warp / 2 * 16 + i / 2 * 8 + g,
                j = first_j + 16 * q + 2 * (2 * c + i % 2) + warp % 2;
      if (row >= tile.rows || j >= p.a.rows) continue;
      static_cast<T*>(p.out)[(tile.first + row) * p.out_stride + j] = total[i] * p.scale;
    }
  }
}

}  // namespace

void add_projection(const Projection& p, Plan& plan) {
  if (p.rows == 0 || p.a.groups == 0) return;
  const bool whole = p.x.is_aligned(p.a.k), wide = whole && p.a.rows > 16;
  const Grid grid{.blocks = (p.rows / kRows + p.a.groups) * ceil_div(p.a.rows, wide ? 32 : 16),
                  .threads = kThreads,
                  .pdl = true};
  with_16_bit_type(p.dtype, [&]<class T>() {
    plan.add("project_rows",
             wide    ? project_rows<T, 32, true>
             : whole ? project_rows<T, 16, true>
                     : project_rows<T, 16, false>,
             grid, p);
  });
}

}  // namespace gmg
