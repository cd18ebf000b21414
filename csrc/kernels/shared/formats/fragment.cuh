// Quantised weights as the tensor cores' A, dequantised exactly in registers from the checkpoint's
// own layout.
//
// Of each chunk of 32 values in a row, lane c takes the c-th eight and dequantises them to four
// pairs (j, j + 4). Putting those in the order of k would take half as many instructions again. So
// x is K-permuted instead: its j-th chunk of 16 bytes holds pair j of each of the four lanes. In
// FP8 a lane has its even values and then its odd ones, and so has a chunk of x.
#pragma once

#include "kernels/shared/device/global_load.cuh"
#include "kernels/shared/formats/e2m1.cuh"
#include "kernels/shared/formats/warp_tile.cuh"

namespace gmg {

// Chunk j of a K-permuted chunk, where word(c, i) is word i of chunk c in the order of k.
template <class Word>
__device__ __forceinline__ Words<4> k_permuted_chunk(int j, Word word) {
  Words<4> chunk;
#pragma unroll
  for (int c = 0; c < 4; ++c)
    chunk[c] = __byte_perm(word(c, j / 2), word(c, j / 2 + 2), j % 2 ? 0x7632 : 0x5410);
  return chunk;
}

// Where value k of a row lies once that is K-permuted.
__device__ __forceinline__ int k_permuted_place(int k) {
  return (k & ~31) | (k & 3) << 3 | (k >> 2 & 7);
}

// Eight activations, K-permuted as dequantised weights are.
__device__ __forceinline__ e2m1::Pairs k_permuted(const uint4& x) {
  return {{__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632),
           __byte_perm(x.y, x.w, 0x5410), __byte_perm(x.y, x.w, 0x7632)}};
}

// By a whole warp, in which each four lanes have a chunk of 32 values in the order of k. Gives each
// lane its eight of the K-permuted chunk.
__device__ __forceinline__ e2m1::Pairs k_permuted_chunk(const uint4& x) {
  e2m1::Pairs own = k_permuted(x);
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const int distance = 1 + step / 2, j = step % 2 * (3 - distance);
    uint32_t &low = own.pair[j], &high = own.pair[j + distance];
    const bool later = threadIdx.x & distance;
    const uint32_t theirs = __shfl_xor_sync(~0u, later ? low : high, distance);
    low = later ? theirs : low, high = later ? high : theirs;
  }
  return own;
}

__device__ __forceinline__ e2m1::Pairs load_permuted_x(uint32_t address, int token_tile) {
  return k_permuted(load_shared<uint4>(address + token_tile * 8 * 256));
}

template <class T>
__device__ __forceinline__ void mma_pairs(float (&sum)[4], const e2m1::Pairs& top,
                                          const e2m1::Pairs& bottom, const e2m1::Pairs& x) {
#pragma unroll
  for (int j = 0; j < 4; j += 2) {
    mma<T>(sum, top.pair[j], bottom.pair[j], top.pair[j + 1], bottom.pair[j + 1], x.pair[j],
           x.pair[j + 1]);
  }
}

// For formats in whose warp tiles lane c takes the c-th 32 values of its rows, and so few scales.
struct LaneRuns {
  __device__ static uint32_t x_offset(uint32_t token, uint32_t chunk) {
    return token * 256 + (chunk ^ (chunk / 8 + token % 2 * 2)) * 16;
  }
  __device__ static uint32_t lane_x() { return x_offset(lane_id() / 4, lane_id() % 4 * 4); }
  __device__ static uint32_t lane_k() { return 32 * (lane_id() % 4); }

  template <int Pitch>
  __device__ static uint32_t lane_weights() {
    return chunk_offset<Pitch>(lane_id() / 4, lane_id() % 4);
  }

  // Row r is g + 8r. `start(r)` comes before the first `dequantize(r, codes, step)`. A lane holds
  // `Held` words of each row at a time.
  template <class T, int N, int Held, int Max, class Start, class Dequantize>
  __device__ __forceinline__ static void multiply_runs(float (&sum)[2][Max][4],
                                                       const WarpTile& warp_tile, uint32_t row_step,
                                                       Start start, Dequantize dequantize) {
    Words<Held> codes[4];
    const auto load_codes = [&](int r, int step) {
      codes[r] = load_shared<Words<Held>>(warp_tile.weights + r * row_step + 4 * step);
    };
#pragma unroll
    for (int r = 0; r < 4; ++r) load_codes(r, 0), start(r);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      e2m1::Pairs a[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        a[r] = dequantize(r, codes[r][step % Held], step);
        if (step + 1 == Held && Held < 4) load_codes(r, Held);
      }
#pragma unroll
      for (int n = 0; n < N; ++n) {
        const e2m1::Pairs x = load_permuted_x(warp_tile.x ^ 16 * step, n);
        mma_pairs<T>(sum[0][n], a[0], a[1], x);
        mma_pairs<T>(sum[1][n], a[2], a[3], x);
      }
    }
  }
};

// A row's scales in a stage: the aligned word in which they start, and the format's selector for
// how far into that word.
struct StagedScales {
  uint32_t address, selector;
};

// One lane's scales for two chunks of 32 values of each of its rows, ready to multiply by.
template <class T, class Format, int Rows>
struct GroupScales {
  PairOf<T> two[Rows];
  uint32_t low[Rows], high[Rows];  // the words in which their bytes lie

  // Those of the stage's `pair`-th two chunks, in order. Unless `aligned`, they may reach into the
  // next word. `staged(r)` gives a row's StagedScales.
  template <class Staged>
  __device__ __forceinline__ void read(const ScaleGroups&, Staged staged, int pair, bool aligned) {
    // A word may serve two pairs. With more rows there are no registers to keep it in.
    const bool has_words = Rows <= 2 && pair * 16 % Format::kGroupK > 0;
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const uint32_t address = staged(r).address + 4 * (pair * 16 / Format::kGroupK);
      if (!has_words)
        low[r] = load_shared<uint32_t>(address),
        high[r] = aligned ? 0 : load_shared<uint32_t>(address + 4);
      two[r] = Format::template scale_pair<T>(low[r], high[r], staged(r).selector, pair);
    }
  }

  // The lane's eight values of the stage's `chunk`-th 32.
  template <class Word>
  __device__ __forceinline__ e2m1::Pairs dequantize(int r, Word codes, int chunk) const {
    return Format::dequantize(codes, chunk % 2 ? two[r].y : two[r].x);
  }
};

// By a whole warp: calls `use` with the scales, or with a quicker form that gives the same bits.
template <class Scales, class Use>
__device__ __forceinline__ void with_quickest(const Scales& scales, Use use) {
  use(scales);
}

// One lane's scales for 16 adjacent values in each of its rows, from shared memory.
template <class T, class Format, int Rows>
struct RunScales {
  T own[Rows] = {};

  // `beside(r)` loads the row's codes.
  template <class Address, class Beside>
  __device__ __forceinline__ void read(const ScaleGroups&, Address address, Beside beside) {
#pragma unroll
    for (int r = 0; r < Rows; ++r)
      beside(r), own[r] = Format::template scale<T>(load_shared<uint8_t>(address(r)), 0);
  }
};

// Likewise for 32 values, from global memory, far ahead of their use.
template <class T, class Format, int Rows>
struct PrefetchedScales {
  using Requested = uint32_t;
  const Requested (&stored)[Rows];

  // A row's. Gives zeros unless `real`.
  __device__ __forceinline__ static Requested request(const ScaleGroups&, const uint8_t* from,
                                                      bool real) {
    return load_ahead<std::conditional_t<Format::kGroupK == 16, uint16_t, uint8_t>>(from, real);
  }

  __device__ __forceinline__ PrefetchedScales(const ScaleGroups&, const Requested (&stored)[Rows])
      : stored(stored) {}

  // For the row's `step`-th eight values.
  __device__ __forceinline__ T of(int r, int step) const {
    return Format::template scale<T>(stored[r], step / 2);
  }
};

// Dequantised values in the order of k.
__device__ __forceinline__ e2m1::Pairs in_order(const e2m1::Pairs& values) {
  const uint32_t (&p)[4] = values.pair;
  return {{__byte_perm(p[0], p[1], 0x5410), __byte_perm(p[2], p[3], 0x5410),
           __byte_perm(p[0], p[1], 0x7632), __byte_perm(p[2], p[3], 0x7632)}};
}

}  // namespace gmg
