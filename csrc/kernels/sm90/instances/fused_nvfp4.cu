#include "kernels/sm90/gemm/fused_kernel.cuh"

namespace gmg::sm90::fused {

static const Register<FusedKernel> registered{
    kernel_of<Rows<__nv_bfloat16, WeightFormat::kNvfp4>>(),
    kernel_of<Rows<__half, WeightFormat::kNvfp4>>(),
    kernel_of<FewRows<__nv_bfloat16, WeightFormat::kNvfp4>>(),
    kernel_of<FewRows<__half, WeightFormat::kNvfp4>>()};

}  // namespace gmg::sm90::fused
