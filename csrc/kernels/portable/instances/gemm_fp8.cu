#include "kernels/portable/gemm/kernel.cuh"

namespace gmg::portable {

static const RegisterLoop<DequantMainloop<__nv_bfloat16, WeightFormat::kFp8>> bf16;
static const RegisterLoop<DequantMainloop<__half, WeightFormat::kFp8>> fp16;
static const RegisterLoop<DequantMainloop<__nv_fp8_e4m3, WeightFormat::kDense>> fp8;

}  // namespace gmg::portable
