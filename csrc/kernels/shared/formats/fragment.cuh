// Quantised weights as the tensor cores' A, dequantised exactly in registers from the checkpoint's
// own layout.
//
// Of each chunk of 32 values in a row, lane c takes the c-th eight and dequantises them to four
// pairs (j, j + 4). Putting those in the order of k would take half as many instructions again. So
// x is K-permuted instead: its j-th chunk of 16 bytes holds pair j of each of the four lanes.
#pragma once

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

// One lane's scales for two chunks of 32 values of a row, ready to multiply by.
template <class T, class Format>
struct GroupScales {
  PairOf<T> two;

  // Those of the stage's `pair`-th two chunks. Unless `aligned`, they may reach into the next word.
  // `selector` is the format's, for a row whose scales start that many bytes into a word.
  __device__ __forceinline__ void read(uint32_t address, int pair, uint32_t selector,
                                       bool aligned) {
    address += 4 * (pair * 16 / Format::kGroupK);
    const uint32_t low = load_shared<uint32_t>(address),
                   high = aligned ? 0 : load_shared<uint32_t>(address + 4);
    two = Format::template scale_pair<T>(low, high, selector, pair);
  }

  // The lane's eight values of the stage's `chunk`-th 32.
  __device__ __forceinline__ e2m1::Pairs dequantize(uint32_t codes, int chunk) const {
    return Format::dequantize(codes, chunk % 2 ? two.y : two.x);
  }
};

// Dequantised values in the order of k.
__device__ __forceinline__ e2m1::Pairs in_order(const e2m1::Pairs& values) {
  const uint32_t (&p)[4] = values.pair;
  return {{__byte_perm(p[0], p[1], 0x5410), __byte_perm(p[2], p[3], 0x5410),
           __byte_perm(p[0], p[1], 0x7632), __byte_perm(p[2], p[3], 0x7632)}};
}

}  // namespace gmg
