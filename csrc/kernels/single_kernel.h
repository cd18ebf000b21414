// A layer of a few tokens in one kernel, whose blocks take the weights register tile by register
// tile.
//
// A tile is 16 weight rows of one slot's expert: eight top rows and eight bottom ones, which with a
// gate are gate's and up's. A register tile is 128 bytes of each of those rows.
#pragma once

#include "kernels/layer.h"

namespace gmg {

inline constexpr int kRegisterRows = 16, kRegisterBytes = 128, kSingleThreads = 512;

namespace single_memory {

// The slots' choices and the block's share; zeros; and a scale and a bias for each output.
inline constexpr int kZeros = 512, kAffine = 1024;
inline constexpr int kEntryBytes = 16, kSumsPitch = 4 * kRegisterRows + 16;

// A register tile's share of x, and for FP4 the factor on its products.
constexpr int x_pitch(int bits) { return kRegisterBytes * 16 / bits + (bits == 4 ? 16 : 0); }

}  // namespace single_memory

// How one of the two GEMMs is cut up.
struct SingleGemm {
  Divisor tiles, register_tiles;     // of an expert; of a tile
  int tile_step, lane_step, bottom;  // in rows: from tile to tile, among top rows, top to bottom
  int row_bytes;
  uint32_t scale_row_bytes, scale_bytes;  // the second of an expert
  int max_tiles;                          // that a block has
  int table, x;                           // places in shared memory
};

struct SingleLayer {
  SingleGemm up_cut, down_cut;
  Divisor blocks, places;          // of a token
  int routed_tiles, shared_tiles;  // of its gate and up
  int down_span;                   // the tiles of each slot that a block has in the down projection
  int log_places;                  // rounded up
  uint32_t down_outputs;           // a block's rows times its places, in whole warps
  int sums, selection, shared_bytes;
  int* share_counters;  // one for each token; they and gate and up's results start as sentinels
  SkinnyGemm up, down;
};

struct SingleKernel : Kernel {
  DType dtype;
  QuantSpec spec;
  void (*add)(const SingleKernel&, const SingleLayer&, Plan&);
};

// Fills in `layer`. Returns null where the problem needs, or is faster with, a kernel for each
// GEMM.
const SingleKernel* select_single_kernel(const LayerProblem& p, SingleLayer& layer, Plan& plan);

}  // namespace gmg
