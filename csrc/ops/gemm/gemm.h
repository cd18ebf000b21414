// grouped_mm, scaled_grouped_mm and moe_group_gemm, and the planner that the layer shares.
#pragma once

#include "kernels/gemm.h"
#include "kernels/skinny_gemm.h"
#include "ops/weights.h"

namespace gmg {

GemmProblem validate_grouped_mm(const Tensor& a, const Tensor& b, const OptionalTensor& offs,
                                const OptionalTensor& bias, const Tensor& out, bool accumulate);
GemmProblem validate_scaled_grouped_mm(const Tensor& a, const Tensor& b, const Tensor& scale_a,
                                       const Tensor& scale_b, const OptionalTensor& offs,
                                       const OptionalTensor& bias, bool use_fast_accum,
                                       const Tensor& out);
SkinnyGemm validate_group_gemm(const Tensor& input, const WeightArguments& weight,
                               const OptionalTensor& expert_counts, const Tensor& out);
// One group: `a` [..., K] times `b`, which is [K, N] or, if `transposed`, [N, K].
SkinnyGemm validate_matmul(const Tensor& a, const Tensor& b, bool transposed, const Tensor& out);
// For an input that quantize_fp8 made to match the weight's scales.
GemmProblem validate_fp8_group_gemm(const Tensor& input, const Tensor& input_scale,
                                    const WeightArguments& weight,
                                    const OptionalTensor& expert_counts, const Tensor& out);

// x times each group of w, into rows that are `out_stride` elements apart. The groups split
// nothing.
GemmProblem gemm_of(const Operand& x, const Operand& w, DType dtype, Array out, int64_t out_stride);
// The same problem, for the kernels for many rows.
GemmProblem gemm_of(const SkinnyGemm& gemm);

// Null where no kernel can run the problem.
const GemmKernel* select_gemm_kernel(const GemmProblem& problem, Plan& plan);

void plan_gemm(const GemmProblem& problem, Plan& plan);
void plan_skinny_gemm(const SkinnyGemm& gemm, Plan& plan);
// By whichever of those two is faster.
void plan_group_gemm(const SkinnyGemm& gemm, Plan& plan);

}  // namespace gmg
