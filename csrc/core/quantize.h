// Quantisation of real values to NVFP4.
#pragma once

#include "core/gpu.h"
#include "core/tensor.h"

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

void quantize_nvfp4(const Nvfp4QuantizeProblem& problem, const Stream& stream);

}  // namespace gmg
