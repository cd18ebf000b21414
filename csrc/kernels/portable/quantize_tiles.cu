// The kernels of kernels/fp8_training.h. A block takes a tile, and a thread 8 by 8 of its values.

#include <cuda_fp8.h>

#include "kernels/fp8_training.h"
#include "kernels/shared/column_scales.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/epilogue/silu_backward.cuh"

namespace gmg {
namespace {

constexpr int kSide = kFp8Block, kAcross = kSide / kVector, kThreads = kAcross * kAcross;

struct alignas(16) Exchange {
  uint2 codes[kSide][kAcross];
  Words<4> largest[kThreads / 32][kAcross];
};

// A largest magnitude passes over NaN, which stays NaN. An infinity spoils all that share its
// scale.
template <class T>
struct Tile {
  using Pair = PairOf<T>;

  Exchange& exchange;
  const int own_row = threadIdx.x / kAcross * kVector, own_column = threadIdx.x % kAcross * kVector;
  Words<4> values[kVector];

  // `line(row)` is where a row of the tile starts. What lies outside reads as zero.
  template <bool Whole, class Line>
  __device__ __forceinline__ void read(Line line, int rows, int columns) {
    const T* from[kVector];
#pragma unroll
    for (int r = 0; r < kVector; ++r) from[r] = line(min(own_row + r, rows - 1)) + own_column;
#pragma unroll
    for (int r = 0; r < kVector; ++r) {
      values[r] = bit_cast<Words<4>>(
          Vector<T>::template read<Whole>(from[r], own_row + r < rows ? columns - own_column : 0));
    }
  }

  __device__ static uint32_t larger(uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(__hmax2(__habs2(bit_cast<Pair>(a)), __habs2(bit_cast<Pair>(b))));
  }
  __device__ static float scale_of(uint32_t largest, bool high) {
    return fp8_scale<false>(high ? bit_cast<Pair>(largest).y : bit_cast<Pair>(largest).x);
  }
  __device__ static uint32_t over_lanes(uint32_t largest) {
#pragma unroll
    for (int distance = 1; distance < kAcross; distance *= 2)
      largest = larger(largest, __shfl_xor_sync(~0u, largest, distance));
    return largest;
  }
  __device__ static uint32_t over_pairs(const Words<4>& w) {
    return larger(larger(w[0], w[1]), larger(w[2], w[3]));
  }

  __device__ __forceinline__ void find_row_scales(float (&scales)[kVector]) const {
#pragma unroll
    for (int r = 0; r < kVector; r += 2) {
      const uint32_t a = over_pairs(values[r]), b = over_pairs(values[r + 1]);
      const uint32_t both =
          over_lanes(larger(__byte_perm(a, b, 0x5410), __byte_perm(a, b, 0x7632)));
      scales[r] = scale_of(both, false), scales[r + 1] = scale_of(both, true);
    }
  }

  __device__ __forceinline__ Words<4> largest_of_columns() const {
    Words<4> largest{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (const Words<4>& row : values) largest[i] = larger(largest[i], row[i]);
      largest[i] = larger(largest[i], __shfl_xor_sync(~0u, largest[i], kAcross));
    }
    if (threadIdx.x % 32 < kAcross) exchange.largest[threadIdx.x / 32][threadIdx.x % 32] = largest;
    __syncthreads();
#pragma unroll
    for (const auto& of_warp : exchange.largest) {
      const Words<4> others = of_warp[threadIdx.x % kAcross];
#pragma unroll
      for (int i = 0; i < 4; ++i) largest[i] = larger(largest[i], others[i]);
    }
    return largest;
  }

  __device__ __forceinline__ float block_scale() const {
    const uint32_t two = over_lanes(over_pairs(largest_of_columns()));
    return fmaxf(scale_of(two, false), scale_of(two, true));
  }

  template <class Value>
  __device__ __forceinline__ static uint2 codes_of(Value value, float inverse) {
    uint16_t pairs[kVector / 2];
#pragma unroll
    for (int i = 0; i < kVector; i += 2) {
      pairs[i / 2] = __nv_cvt_float2_to_fp8x2({value(i) * inverse, value(i + 1) * inverse},
                                              __NV_SATFINITE, __NV_E4M3);
    }
    return bit_cast<uint2>(pairs);
  }
  __device__ float at(int r, int c) const { return bit_cast<Vector<T>>(values[r])[c]; }

  // Of eight codes, `count` exist.
  template <bool Whole>
  __device__ __forceinline__ static void store_codes(uint8_t* to, uint2 codes, int count) {
    if (count >= kVector && (Whole || reinterpret_cast<uintptr_t>(to) % 8 == 0))
      return store(to, codes);
#pragma unroll 1
    for (int i = 0; i < min(count, kVector) && !Whole; ++i)
      to[i] = __byte_perm(codes.x, codes.y, i);
  }

  // `of_row(r)` is the inverse of that row's scale.
  template <bool Whole, class Scale>
  __device__ __forceinline__ void write(uint8_t* to, int64_t stride, int rows, int columns,
                                        Scale of_row) const {
#pragma unroll
    for (int r = 0; r < kVector; ++r) {
      store_codes<Whole>(to + (own_row + r) * stride + own_column,
                         codes_of([&](int c) { return at(r, c); }, of_row(r)),
                         own_row + r < rows ? columns - own_column : 0);
    }
  }

  // Each column becomes a line. A barrier must lie between two calls, as finding the scales has.
  template <bool Whole, class Scale>
  __device__ __forceinline__ void write_transposed(uint8_t* to, int64_t stride, int rows,
                                                   int columns, Scale of_column) const {
    const int across = threadIdx.x % kAcross, down = threadIdx.x / kAcross;
#pragma unroll
    for (int c = 0; c < kVector; ++c)
      exchange.codes[own_column + c][down ^ across] =
          codes_of([&](int r) { return at(r, c); }, of_column(c));
    __syncthreads();
#pragma unroll
    for (int line = own_row; line < own_row + kVector; ++line) {
      store_codes<Whole>(to + line * stride + own_column, exchange.codes[line][down ^ across],
                         line < columns ? rows - own_column : 0);
    }
  }

  // The tile is the block's run, from column `first` on of `width`.
  __device__ __forceinline__ void write_run(const Fp8Rows& by_row, const Fp8Rows& by_column,
                                            int64_t number, Runs::Run run, int first,
                                            int width) const {
    float scales[kVector];
    if (by_row.codes) {
      find_row_scales(scales);
      write<true>(by_row.codes + run.first * by_row.stride + first, by_row.stride, run.rows,
                  round_up(width - first, kVector),
                  [&](int r) { return __fdividef(1.f, scales[r]); });
#pragma unroll
      for (int r = 0; r < kVector; ++r) {
        if (own_column == 0 && own_row + r < run.rows)
          by_row.scales[int64_t{run.first + own_row + r} * ceil_div(width, kSide) + first / kSide] =
              scales[r];
      }
    }
    if (!by_column.codes) return;
    const Words<4> largest = largest_of_columns();
#pragma unroll
    for (int c = 0; c < kVector; c += 2) {
      const uint32_t word =
          pack_scales(scale_of(largest[c / 2], false), scale_of(largest[c / 2], true));
      scales[c] = unpack_scale(word, false), scales[c + 1] = unpack_scale(word, true);
      if (own_row == 0 && first + own_column < width)
        by_column.scales[number * (by_column.stride / 2) + scale_word_of(first + own_column + c)] =
            scales[c + 1];
    }
    write_transposed<true>(by_column.codes + (number * width + first) * kSide, kSide, kSide,
                           width - first, [&](int c) { return __fdividef(1.f, scales[c]); });
  }
};

template <class T, bool Whole>
__global__ void __launch_bounds__(kThreads, Whole ? 4 : 2)
    quantize_blocks(const __grid_constant__ BlockQuantize p) {
  __shared__ Exchange exchange;
  const Operand& w = p.weights;
  const int lines = w.k_major ? w.rows : w.k, length = w.k_major ? w.k : w.rows,
            across = ceil_div(uint32_t(length), kSide);
  const int line = blockIdx.x / across * kSide, first = blockIdx.x % across * kSide;
  const int64_t group = blockIdx.y, row = w.k_major ? line : first, k = w.k_major ? first : line;
  Tile<T> tile{exchange};
  tile.template read<Whole>(
      [&](int r) {
        return reinterpret_cast<const T*>(w.data + group * w.group_stride +
                                          (line + r) * w.line_stride()) +
               first;
      },
      lines - line, length - first);
  const float scale = tile.block_scale();
  if (threadIdx.x == 0) {
    p.scales[(group * ceil_div(uint32_t(w.rows), kSide) + row / kSide) *
                 ceil_div(uint32_t(w.k), kSide) +
             k / kSide] = scale;
  }
  uint8_t* to = p.codes + (group * w.rows + row) * p.stride + k;
  const auto same = [inverse = __frcp_rn(scale)](int) { return inverse; };  // as on the CPU
  w.k_major
      ? tile.template write<Whole>(to, p.stride, lines - line, length - first, same)
      : tile.template write_transposed<Whole>(to, p.stride, lines - line, length - first, same);
  // So that this kernel's end implies that of one beside which it runs.
  if (blockIdx.x + blockIdx.y == 0) grid_dependency_wait();
}

// The grid's y is a band of so many tiles across.
template <class T, bool Whole>
__global__ void __launch_bounds__(kThreads, Whole ? 3 : 2)
    quantize_runs(const __grid_constant__ RunQuantize p, uint32_t band) {
  __shared__ Exchange exchange;
  const int number = blockIdx.x / band, first = (blockIdx.y * band + blockIdx.x % band) * kSide;
  launch_dependents();
  grid_dependency_wait();
  const Runs::Run run = p.runs.list[number];
  if (run.rows == 0 || first >= p.width) return;
  Tile<T> tile{exchange};
  tile.template read<Whole>(
      [&](int r) {
        const int row = run.first + r;
        return static_cast<const T*>(p.x.data) + (p.x.token ? p.x.token[row] : row) * p.x.stride +
               first;
      },
      run.rows, p.width - first);
  tile.write_run(p.by_row, p.by_column, number, run, first, p.width);
}

// A thread's three tiles wait their turn in shared memory.
using WaitingTiles = Words<4>[3][kVector][kThreads];

__global__ void __launch_bounds__(kThreads, 2)
    quantize_silu_gradient(const __grid_constant__ SiluGradientQuantize p) {
  using T = __nv_bfloat16;
  extern __shared__ __align__(16) uint8_t shared[];
  auto& waiting = *reinterpret_cast<WaitingTiles*>(shared);
  const int across = p.width / kSide, number = blockIdx.x / across,
            first = blockIdx.x % across * kSide;
  launch_dependents();
  grid_dependency_wait();
  const Runs::Run run = p.runs.list[number];
  if (run.rows == 0) return;
  // The first tile is in registers by the time that the exchange takes its place.
  Tile<T> tile{*reinterpret_cast<Exchange*>(shared)};
#pragma unroll 1
  for (int half = 0; half < kVector; half += 4) {
    Vector<T> dh[4], gate[4], up[4];
    float weights[4];
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const bool real = tile.own_row + half + r < run.rows;
      const int64_t row = run.first + tile.own_row + half + r, column = first + tile.own_column;
      const T* z = static_cast<const T*>(p.z) + row * 2 * p.width + column;
      dh[r] = Vector<T>::read<true>(static_cast<const T*>(p.dh) + row * p.width + column, real);
      gate[r] = Vector<T>::read<true>(z, real), up[r] = Vector<T>::read<true>(z + p.width, real);
      weights[r] = real ? p.weight[row] : 0.f;
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const SiluBackward<T> found(dh[r], gate[r], up[r], weights[r]);
      waiting[0][half + r][threadIdx.x] = found.for_gate;
      waiting[1][half + r][threadIdx.x] = found.for_up;
      waiting[2][half + r][threadIdx.x] = found.h;
      const float dot = sum_of_lanes<kAcross>(found.dot);
      if (const int row = tile.own_row + half + r; tile.own_column == 0 && row < run.rows)
        p.dots[int64_t{run.first + row} * across + first / kSide] = dot;
    }
  }
#pragma unroll 1
  for (int part = 0; part < 3; ++part) {
#pragma unroll
    for (int r = 0; r < kVector; ++r) tile.values[r] = waiting[part][r][threadIdx.x];
    if (part == 0) __syncthreads();
    const bool dz = part < 2;
    tile.write_run(dz ? p.dz_by_row : Fp8Rows{}, dz ? p.dz_by_column : p.h_by_column, number, run,
                   first + part % 2 * p.width, p.width << dz);
  }
}

// One warp scans the experts, and all then list their runs.
__global__ void __launch_bounds__(kThreads) list_runs(const int* ends, int experts, Runs runs) {
  launch_dependents();
  grid_dependency_wait();
  const auto begin_of = [](const int* of, int expert) { return expert > 0 ? of[expert - 1] : 0; };
  for (int expert = threadIdx.x, before = 0; threadIdx.x < 32 && expert < round_up(experts, 32);
       expert += 32) {
    const int own = expert < experts ? round_up(ends[expert] - begin_of(ends, expert), kSide) : 0;
    const int end = before + scan_lanes(own, [](int a, int b) { return a + b; });
    if (expert < experts) runs.ends[expert] = end;
    before = __shfl_sync(~0u, end, 31);
  }
  __syncthreads();
  for (int number = threadIdx.x; number < runs.most; number += kThreads) {
    int expert = 0;
    for (int step = kMaxExperts / 2; step > 0; step /= 2) {
      if (expert + step < experts && runs.ends[expert + step - 1] <= kSide * number) expert += step;
    }
    const int first = begin_of(ends, expert) + kSide * number - begin_of(runs.ends, expert);
    runs.list[number] = {first, min(max(ends[expert] - first, 0), kSide)};
  }
}

}  // namespace

void add_block_quantize(const BlockQuantize& p, Plan& plan) {
  const Operand& w = p.weights;
  const int64_t tiles = ceil_div(int64_t{w.rows}, kSide) * ceil_div(int64_t{w.k}, kSide);
  if (tiles == 0 || w.groups == 0) return;
  const bool whole = w.has_aligned_lines() && (w.rows | w.k) % kVector == 0;
  with_16_bit_type(p.dtype, [&]<class T>() {
    plan.add("quantize_blocks", whole ? quantize_blocks<T, true> : quantize_blocks<T, false>,
             {.blocks = Blocks(tiles, w.groups), .threads = kThreads, .pdl = p.beside}, p);
  });
}

void add_runs(const SortedRows& rows, int experts, const Runs& runs, Plan& plan) {
  plan.add("list_runs", list_runs, {.blocks = 1, .threads = kThreads, .pdl = true}, rows.ends,
           experts, runs);
}

void add_run_quantize(const RunQuantize& p, Plan& plan) {
  if (p.width == 0 || (!p.by_row.codes && !p.by_column.codes)) return;
  // Each token's row is gathered several times, so a band of all rows should stay in L2.
  const int64_t across = ceil_div(int64_t{p.width}, kSide), band = std::min<int64_t>(across, 4);
  const Grid grid{.blocks = Blocks(p.runs.most * band, ceil_div(across, band)),
                  .threads = kThreads,
                  .pdl = true};
  with_16_bit_type(p.dtype, [&]<class T>() {
    plan.add("quantize_runs",
             p.x.is_aligned(p.width) ? quantize_runs<T, true> : quantize_runs<T, false>, grid, p,
             band);
  });
}

void add_silu_gradient_quantize(const SiluGradientQuantize& p, Plan& plan) {
  plan.add("quantize_silu_gradient", quantize_silu_gradient,
           {.blocks = int64_t{p.runs.most} * (p.width / kSide),
            .threads = kThreads,
            .shared_bytes = sizeof(WaitingTiles),
            .pdl = true},
           p);
}

}  // namespace gmg
