// Quantisation of real values.
#pragma once

#include "common/math.h"
#include "common/plan.h"
#include "kernels/live_rows.h"

namespace gmg {

// `matrices` matrices of rows x k, each with its own global scale and its own swizzled scales.
struct Nvfp4QuantizeProblem {
  const void* x;
  DType dtype;
  uint8_t *packed, *scales;
  float* global_scale;
  int matrices, rows, k;
  bool find_global_scale;  // write it first, from the largest finite magnitude
};

// How far the GEMM that writes some sorted rows has come, for a kernel that runs beside it.
struct StoredGroups {
  const int* stored;  // for each group: its rows, summed over its `tiles` along n; null for none
  const int* ends;
  int groups, tiles;
};

// Quantises rows to E4M3, with a scale for each `block` values. There are `blocks` in a row.
//
// Without `scales` it rounds through FP8 instead: `out`, which may be `x`, gets each code times its
// scale, in x's type.
struct Fp8QuantizeProblem {
  const void* x;
  DType dtype;
  void* out;
  float* scales;
  int rows, k, block, blocks = ceil_div(k, std::max(block, 1));
  bool saturates = false;  // an infinity becomes 448; otherwise it spoils its scale group
  bool beside = false;     // it runs beside the previous kernel, on which it must not depend
  LiveRows live;
  bool permutes = false;   // see formats/fragment.cuh; for aligned rows of a multiple of 32 values
  StoredGroups awaited{};  // with `beside`, lets it depend on the previous kernel
};

void add_quantize_fp8(const Fp8QuantizeProblem& problem, Plan& plan);
void add_quantize_nvfp4(const Nvfp4QuantizeProblem& problem, Plan& plan);

}  // namespace gmg
