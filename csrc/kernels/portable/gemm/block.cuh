// What the parts of the portable grouped GEMM share: the tile's size, and where its rows come from.
#pragma once

#include "kernels/gemm.h"
#include "kernels/shared/device/groups.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/formats/warp_tile.cuh"

namespace gmg::portable {

inline constexpr int kThreads = 256, kWeightRows = 256, kTokens = 128;
inline constexpr int kPipelineBytes = kPortableSharedBytes - 1024;

struct Params {
  GemmProblem gemm;

  int n_blocks;
};

// As many stages as fit. A narrow tile is bound by memory, and has room for more.
constexpr int stages_of(int stage_bytes) { return std::min(kPipelineBytes / stage_bytes, 6); }

struct Block {
  const GemmProblem& p;
  const GemmTile& tile;
  uint32_t pipeline;
  const EpilogueArgs& epilogue = p.epilogue;

  __device__ static int warp() { return threadIdx.x / 32; }

  // Where gate and up lie in halves, a tile has 128 rows of each.
  __device__ __forceinline__ int weight_row(int row) const {
    if (!epilogue.activation.halves()) return tile.n + row;
    return tile.n / 2 + row % 128 + row / 128 * (p.n / 2);
  }
  __device__ __forceinline__ int weight_end(int row) const {
    return p.n >> (epilogue.activation.halves() && row < 128);
  }

  // What to load for a row of the tile. Those past its end repeat the last, since rows do not mix.
  __device__ __forceinline__ int source_in_w(int row) const {
    return min(weight_row(row), weight_end(row) - 1);
  }
  __device__ __forceinline__ int source_in_x(int row) const {
    const int sorted = tile.row + min(row, tile.rows - 1);
    return p.x.gather ? p.x.gather[sorted] : sorted;
  }

  // The start of each row, while the tile before this one is stored.
  __device__ __forceinline__ void prefetch() const {
    if (tile.rows == 0 || tile.k_end <= tile.k_begin || tile.k_begin > 0) return;
    const auto start = [&](const Operand& of, int row) {
      if (of.k_major) prefetch_l2(of.data + tile.group * of.group_stride + row * of.row_stride);
    };
    start(p.w, source_in_w(threadIdx.x));
    if (threadIdx.x < kTokens) start(p.x, source_in_x(threadIdx.x));
  }

  // Copies start at multiples of 16 bytes, so the first stage may begin before the tile's k does.
  __device__ int first_k() const { return tile.k_begin & ~15; }
};

}  // namespace gmg::portable
