// Validation of grouped_mm and scaled_grouped_mm, which become one kind of problem.
#pragma once

#include <optional>

#include "kernels/gemm.h"

namespace gmg {

GemmProblem validate_grouped_mm(const Tensor& a, const Tensor& b, const std::optional<Tensor>& offs,
                                const std::optional<Tensor>& bias, const Tensor& out);
GemmProblem validate_scaled_grouped_mm(const Tensor& a, const Tensor& b, const Tensor& scale_a,
                                       const Tensor& scale_b, const std::optional<Tensor>& offs,
                                       const std::optional<Tensor>& bias, bool use_fast_accum,
                                       const Tensor& out);

}  // namespace gmg
