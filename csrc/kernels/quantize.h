// Quantisation of real values.
#pragma once

#include "common/gpu_spec.h"
#include "common/tensor.h"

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

// Rounds 16-bit rows to the nearest E4M3 value times a scale, amax / 448, that `block` values
// share. `out` may be `x`.
struct Fp8RoundProblem {
  const void* x;
  void* out;
  DType dtype;
  int rows, k, block;
};

// Quantises rows to E4M3, with a scale for each run of `block` values. There are `blocks` in a row.
struct Fp8QuantizeProblem {
  const void* x;
  DType dtype;
  uint8_t* data;
  float* scales;
  int rows, k, block, blocks;
  bool saturates = false;  // an infinity becomes 448; otherwise it spoils its run
  bool beside = false;     // it runs beside the previous kernel, on which it must not depend
};

void quantize_fp8(const Fp8QuantizeProblem& problem, const Stream& stream);
void round_through_fp8(const Fp8RoundProblem& problem, const Stream& stream);
void quantize_nvfp4(const Nvfp4QuantizeProblem& problem, const Stream& stream);

}  // namespace gmg
