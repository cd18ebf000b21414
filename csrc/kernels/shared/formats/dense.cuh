// 16-bit weights, with either axis contiguous. Both orders sum alike, and give the same bits.
#pragma once

#include "kernels/shared/formats/warp_tile.cuh"

namespace gmg {

template <bool Transposed>
struct DenseIn : FormatOf<spec_number("dense")>, MatrixLoads {
  static constexpr bool kTransposed = Transposed;

  __device__ static uint32_t x_offset(uint32_t token, uint32_t chunk) {
    return chunk_offset<64>(token, chunk);
  }
  __device__ static uint32_t lane_x() { return x_offset(lane_id() % 8, lane_id() / 8); }

  template <int Pitch>
  __device__ static uint32_t lane_weights() {
    if constexpr (!Transposed) return MatrixLoads::lane_weights<Pitch>();
    return chunk_offset<Pitch>(lane_id() / 16 * 8 + lane_id() % 8, lane_id() / 8 % 2);
  }

  template <class T, int N, int Pitch, int Max>
  __device__ __forceinline__ static void multiply(float (&sum)[2][Max][4],
                                                  const WarpTile& warp_tile) {
    Words<4> b[N];
#pragma unroll
    for (int n = 0; n < N; ++n) b[n] = load_matrices(warp_tile.x + n * 8 * 64);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        const Words<4> a =
            Transposed ? load_matrices<true>((warp_tile.weights ^ 32 * tile) + half * 16 * Pitch)
                       : load_words<Pitch>(warp_tile, tile, half);
#pragma unroll
        for (int n = 0; n < N; ++n) {
          mma<T>(sum[tile][n], a[0], a[1], a[2], a[3], b[n][2 * half], b[n][2 * half + 1]);
        }
      }
    }
  }
};

using Dense = DenseIn<false>;

}  // namespace gmg
