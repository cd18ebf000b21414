#include "kernels/sm90/gemm/fused_kernel.cuh"

namespace gmg::sm90::fused {

static const Register<FusedKernel> registered{
    kernel_of<Fp8Rows>(), kernel_of<FewRows<__nv_bfloat16, WeightFormat::kFp8>>(),
    kernel_of<FewRows<__half, WeightFormat::kFp8>>(),
    kernel_of<Rows<__nv_bfloat16, WeightFormat::kFp8>>(),
    kernel_of<Rows<__half, WeightFormat::kFp8>>()};

}  // namespace gmg::sm90::fused
