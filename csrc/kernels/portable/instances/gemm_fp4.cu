#include "kernels/portable/gemm/kernel.cuh"

namespace gmg::portable {

static const RegisterLoop<DequantMainloop<__nv_bfloat16, WeightFormat::kNvfp4>> nvfp4_bf16;
static const RegisterLoop<DequantMainloop<__half, WeightFormat::kNvfp4>> nvfp4_fp16;
static const RegisterLoop<DequantMainloop<__nv_bfloat16, WeightFormat::kMxfp4>> mxfp4_bf16;

}  // namespace gmg::portable
