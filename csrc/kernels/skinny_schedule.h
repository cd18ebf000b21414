// How the skinny GEMM is cut up. The host works out every step and stride, since the kernel reads
// these constants for free and has few instructions to spare when it dequantises FP4.
#pragma once

#include "kernels/skinny_gemm.h"
#include "kernels/skinny_stage.h"

namespace gmg {

// With gate and up in two parts of the weights, a tile's first half holds gate's rows and its
// second half the matching rows of up.
struct SkinnyTile {
  int rows, log_rows;
  int across, log_across;  // warp tiles along K
  int span;                // rows in each part: `rows`, or half of them
  int part_rows;           // N, or N / 2

  // `first` is where the tile starts within a part, and `row` a row of the tile.
  GMG_HOST_DEVICE int weight_row(int first, int row) const {
    return first + (row < span ? row : row - span + part_rows);
  }
  // How many rows exist from this one on; not positive if it does not.
  GMG_HOST_DEVICE int rows_left(int first, int row) const {
    return part_rows - first - (row & (span - 1));
  }
};

// A pointer's steps: to the tile's next stage, and from its last stage to the next tile's first.
struct Steps {
  int64_t stage, tile;
};

// How the persistent kernel fetches scales. The first is the slowest: each copy in flight holds a
// line of L1, and scales lie in as many lines as a tile has rows.
enum class ScaleLoads : int {
  kCopies,      // by cp.async, with each stage
  kBoxes,       // by TMA, with each stage; rows of scales must be multiples of 16 bytes
  kWholeTiles,  // all of a tile's, which are contiguous, with its first stage; K must be short
};

struct SkinnySchedule {
  // Groups and row blocks multiply to the grid's size.
  int group_rows, groups, tiles_per_block;
  Divisor row_blocks;
  int first_wave;  // blocks that fill their pipelines before the previous kernel ends
  int shared_bytes;
  SkinnyTile tile;
  int stage_k;

  // A stage's weights are lines, along the contiguous axis, by columns of 64 bytes. A thread copies
  // the same 16 bytes from one line in each quarter of the lines.
  bool aligned;       // every such chunk is whole, and starts at a multiple of 16
  bool half_aligned;  // or at least of 8
  bool has_block_scales;
  bool keeps_lines;  // L2 is not to give up transposed weights first
  int log_columns, column_bytes, quarter_bytes;
  int quarter_line[4];  // within a part
  int64_t quarter_offset[4];
  Steps weight_steps;

  // The bytes of scale groups. With FP4, a thread copies the same word from a row in each half of
  // the tile, or from one.
  int scales_of_row, scale_pitch;
  int64_t half_scale_offset;
  Steps scale_steps;

  int scales_start, x_start;  // in a stage

  // Of the persistent kernel, whose pipeline is the same for all groups.
  int stages, stage_bytes, sums_bytes;
  // The last so many ranges of tiles go out in parts, so that the blocks end together.
  int cut_ranges, part_tiles;
  ScaleLoads scale_loads;
  // With kWholeTiles: a pipeline of its own, from `tile_scales` on, in which each part of a tile
  // has a place of `part_scale_bytes`.
  int tile_scales, tile_scale_slots, tile_scale_bytes, part_scale_bytes;
  // The parts of a stage's address, and of k, that move its scales.
  uint32_t scale_stage_mask, scale_k_mask;
};

// A layer's two GEMMs, for the persistent kernel.
struct SkinnyPair {
  const SkinnyGemm &up, &down;
  const SkinnyKernel &up_kernel, &down_kernel;
  SkinnySchedule up_schedule, down_schedule;

  // Lays out one pipeline for both. Returns whether that has enough stages.
  bool share_pipeline();
};

// The cost model.
const SkinnyKernel& select_skinny_kernel(const SkinnyGemm& gemm, const RowLoad& load, Plan& plan);
// For a GEMM on its own, with at least one row and one column.
double skinny_microseconds(const SkinnyKernel& kernel, const SkinnyGemm& gemm, const GpuSpec& gpu);
// `groups` is the most that there can be, each of up to `group_rows` rows.
SkinnySchedule schedule_skinny_gemm(const SkinnyKernel& kernel, const SkinnyGemm& gemm,
                                    const RowLoad& load, int group_rows, int groups,
                                    const GpuSpec& gpu);

// Fills in what follows from the kernel's tile, for groups of up to `group_rows` rows.
SkinnySchedule tile_geometry(const SkinnyGemm& gemm, const SkinnyKernel& kernel, int group_rows,
                             const GpuSpec& gpu);

}  // namespace gmg
