// Validation of expert weights.
#pragma once

#include <tuple>

#include "common/check.h"
#include "common/operand.h"

namespace gmg {

using OptionalTensor = std::optional<Tensor>;

// Three arguments of a raw op. The dtypes of `data` [E, N, K] and `scale` tell the row of
// kQuantSpecs. Packed values and E8M0 may come as uint8. Scale bytes are [E, N, K / group], and
// block scales [E, parts, N blocks, K blocks]. Float scales are [E, N, groups], or with zero points
// [E, N, groups, 2]. 16-bit weights have neither, and may be transposed.
//
// `row_scale` is FP32 [E, 1], [E, 2] or [E, N], and each value scales a range of adjacent rows.
struct WeightArguments {
  Tensor data;
  OptionalTensor scale, row_scale;

  auto fields() { return std::tie(data, scale, row_scale); }

  Operand check(DType x_dtype) const;
};

}  // namespace gmg
