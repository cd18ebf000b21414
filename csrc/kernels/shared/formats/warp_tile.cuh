// What a weight format gives the skinny GEMM: how one warp multiplies its warp tile of a stage.
//
// A warp tile is 32 weight rows by 64 bytes (transposed: 32 of K by 32 rows) and is mma's A, in two
// row tiles. Its lines lie `Pitch` bytes apart, 64 or 128. The tokens are B, in tiles of eight. A
// format has:
//   x_offset(token, chunk)   where a 16-byte chunk of a token's share of K lies in the warp tile's
//   x.
//                            Chunks stay within their 128 bytes: scattered, they copy slowly
//   lane_weights<Pitch>()    where this lane first reads in the warp tile's weights
//   lane_x()                 and in its x
//   lane_k()                 with scale groups: the value whose scale it first reads
//   multiply<T, N, Pitch>(sum, warp tile)   adds the product for the first N tiles of tokens
#pragma once

#include "kernels/shared/device/async_copy.cuh"
#include "kernels/shared/device/mma.cuh"
#include "kernels/shared/formats/format.cuh"

namespace gmg {

// One lane's addresses in shared memory.
struct WarpTile {
  uint32_t weights, x;
  // The first scale of row g in each row tile, and the distance to row g + 8.
  uint32_t scales[2], scale_step;
  bool scaled;           // FP8 may have no block scales
  uint32_t weight_step;  // from row g to row g + 8, in a ragged form
  ScaleGroups groups;

  __device__ WarpTile in(uint32_t stage) const {
    return {stage + weights, stage + x, {stage + scales[0], stage + scales[1]}, scale_step, scaled,
            weight_step,     groups};
  }
};

// Where a 16-byte chunk of a line lies, in TMA's swizzle for lines of that length.
template <int Pitch>
__device__ __forceinline__ uint32_t chunk_offset(uint32_t line, uint32_t chunk) {
  return line * Pitch + (chunk ^ (line % 8 * Pitch / 128)) * 16;
}

__device__ __forceinline__ uint32_t lane_id() { return threadIdx.x % 32; }

// For formats that read their weights as matrices.
struct MatrixLoads {
  template <int Pitch>
  __device__ static uint32_t lane_weights() {
    return chunk_offset<Pitch>(lane_id() % 16, lane_id() / 16);
  }

  // Word c of chunks 2 * half and 2 * half + 1 in rows g and g + 8, in the order of mma's A.
  template <int Pitch>
  __device__ __forceinline__ static Words<4> load_words(const WarpTile& warp_tile, int tile,
                                                        int half) {
    return load_matrices((warp_tile.weights ^ 32 * half) + tile * 16 * Pitch);
  }
};

// Calls `function.template operator()<N>()` for the fewest tiles of eight that hold `count` tokens.
template <int Max, class Function>
__device__ __forceinline__ void with_token_tiles(int count, Function function) {
  if constexpr (Max > 1) {
    if (count <= 8 * (Max - 1)) return with_token_tiles<Max - 1>(count, function);
  }
  function.template operator()<Max>();
}

// Keeps a value in a register, which the compiler would otherwise work out again for each stage.
__device__ __forceinline__ uint32_t kept(uint32_t value) {
  return __shfl_sync(~0u, value, lane_id());
}

}  // namespace gmg
