// moe_group_gemm: its validation, and the choice between the few-row kernels and the grouped GEMM.
#pragma once

#include "common/plan.h"
#include "kernels/gemm.h"
#include "kernels/skinny_gemm.h"
#include "ops/weights.h"

namespace gmg {

SkinnyGemm validate_group_gemm(const Tensor& input, const WeightArguments& weight,
                               const std::optional<Tensor>& expert_counts, const Tensor& out);
void run_group_gemm(const SkinnyGemm& gemm, const Stream& stream);
Plan explain_group_gemm(const SkinnyGemm& gemm, const GpuSpec& gpu);

// For an input that quantize_fp8 made to match the weight's scales.
GemmProblem validate_fp8_group_gemm(const Tensor& input, const Tensor& input_scale,
                                    const WeightArguments& weight,
                                    const std::optional<Tensor>& expert_counts, const Tensor& out);

}  // namespace gmg
