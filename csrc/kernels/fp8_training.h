// The quantisers of training in FP8. Each works on tiles of 128 by 128 values, so it can transpose
// them: the FP8 tensor cores need both operands contiguous along the sum.
#pragma once

#include "kernels/rows.h"

namespace gmg {

// `codes` [groups, rows, stride] and `scales` [groups, ceil(rows / 128), ceil(k / 128)], from
// 16-bit weights with either axis contiguous.
struct BlockQuantize {
  Operand weights;
  DType dtype;
  uint8_t* codes;
  int64_t stride;
  float* scales;
  bool beside = false;  // it runs beside the previous kernel, on which it must not depend
};
void add_block_quantize(const BlockQuantize& problem, Plan& plan);

// Each expert's sorted rows, cut into runs of 128. Its last run is padded with zeros.
struct Runs {
  struct Run {
    int first, rows;
  };
  int* ends;  // [experts], counted in padded rows
  Run* list;  // [most]; those past the last have no rows
  int most;
};
void add_runs(const SortedRows& rows, int experts, const Runs& runs, Plan& plan);

// Sorted rows in E4M3, in one of two layouts. Absent where `codes` is null.
//
//                codes                 scales
//   by row       [rows, stride]        [rows, ceil(width / 128)]
//   by column    [runs, width, 128]    [runs, stride / 2], as kernels/shared/column_scales.cuh says
struct Fp8Rows {
  uint8_t* codes;
  float* scales;
  int64_t stride;
};

struct RunQuantize {
  DType dtype;
  RowView x;
  int width;
  Runs runs;
  Fp8Rows by_row, by_column;
};
void add_run_quantize(const RunQuantize& problem, Plan& plan);

// As SiluGradient, but it quantises dz and h instead of storing them. For BF16, and a `width` that
// is a multiple of 128.
struct SiluGradientQuantize {
  const void *dh, *z;
  const float* weight;
  float* dots;  // [rows, width / 128]
  int width;
  Runs runs;
  Fp8Rows dz_by_row, dz_by_column, h_by_column;
};
void add_silu_gradient_quantize(const SiluGradientQuantize& problem, Plan& plan);

}  // namespace gmg
