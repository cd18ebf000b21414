// moe_group_gemm: its validation, and the choice between the few-row kernels and the grouped GEMM.
#pragma once

#include "core/expert_gemm.h"
#include "core/grouped_gemm.h"
#include "core/plan.h"
#include "plan/weights.h"

namespace gmg {

ExpertGemm validate_group_gemm(const Tensor& input, const WeightArguments& weight,
                               const std::optional<Tensor>& expert_counts, const Tensor& out);
void run_group_gemm(const ExpertGemm& gemm, const Stream& stream);
Plan explain_group_gemm(const ExpertGemm& gemm, const Gpu& gpu);

// For an input that quantize_fp8 made to match the weight's scales.
GroupedGemm validate_fp8_group_gemm(const Tensor& input, const Tensor& input_scale,
                                    const WeightArguments& weight,
                                    const std::optional<Tensor>& expert_counts, const Tensor& out);

}  // namespace gmg
