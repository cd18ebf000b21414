// A layer of a few tokens in one kernel, whose blocks take the weights piece by piece.
//
// A tile is 16 weight rows of one slot's expert: eight top rows and eight bottom ones, which with a
// gate are gate's and up's. A piece is 128 bytes of each of those rows.
#pragma once

#include <string>

#include "core/layer.h"

namespace gmg {

inline constexpr int kPieceRows = 16, kPieceBytes = 128, kTokenThreads = 512;

namespace token_memory {

// The slots' choices and the block's share; zeros; and a scale and a bias for each output.
inline constexpr int kZeros = 512, kAffine = 1024;
inline constexpr int kEntryBytes = 16, kSumsPitch = 4 * kPieceRows + 16;

// A piece's share of x, and for FP4 the factor on its products.
constexpr int x_pitch(WeightFormat format) {
  return kPieceBytes * 16 / bits_of(format) + (bits_of(format) == 4 ? 16 : 0);
}

}  // namespace token_memory

// How one of the two GEMMs is cut up.
struct TokenGemm {
  Divisor tiles, pieces;             // of an expert; of a tile
  int tile_step, lane_step, bottom;  // in rows: from tile to tile, among top rows, top to bottom
  int row_bytes;
  uint32_t scale_row_bytes, scale_bytes;  // the second of an expert
  int most_tiles;                         // that a block has
  int table, x;                           // places in shared memory
};

struct TokenLayer {
  TokenGemm up_cut, down_cut;
  Divisor blocks, top_k;  // of a token
  int down_span;          // the tiles of each slot that a block has in the down projection
  int log_places;         // of top_k, rounded up
  uint32_t down_outputs;  // a block's rows times its places, in whole warps
  int sums, selection, shared_bytes;
  int* tickets;  // one for each token; they and gate and up's results start with every bit set
  ExpertGemm up, down;
};

struct TokenKernel {
  std::string name;
  WeightFormat format;
  DType dtype;
  void (*launch)(const TokenLayer&, const Stream&);
};

}  // namespace gmg
