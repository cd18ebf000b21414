// Validation of expert weights.
#pragma once

#include <optional>
#include <tuple>

#include "common/tensor.h"
#include "common/weights.h"

namespace gmg {

// Three arguments of a raw op. Their dtypes tell the format:
//
//   data            scale                             format
//   16-bit          none                              dense, in either order
//   E4M3            none, or FP32 [E, parts, Nb, Kb]  FP8
//   uint8 or FP4    E4M3 [E, N, K/16]                 NVFP4
//   uint8 or FP4    uint8 or E8M0 [E, N, K/32]        MXFP4
//
// `row_scale` is FP32 [E, 1], [E, 2] or [E, N], and each value scales a run of adjacent rows.
struct WeightArguments {
  Tensor data;
  std::optional<Tensor> scale, row_scale;

  auto fields() { return std::tie(data, scale, row_scale); }

  // Checks all but the layout. `x_dtype` is that of the activations.
  Weights check(DType x_dtype) const;
  void check_layout() const;
  void check_no_overlap(const Tensor& written) const;
};

}  // namespace gmg
