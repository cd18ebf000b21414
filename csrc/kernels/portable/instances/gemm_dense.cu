#include "kernels/portable/gemm/kernel.cuh"

namespace gmg::portable {

static const RegisterLoop<DenseMainloop<__nv_bfloat16>> bf16;
static const RegisterLoop<DenseMainloop<__half>> fp16;

}  // namespace gmg::portable
