#include "kernels/sm90/gemm/kernel.cuh"

namespace gmg::sm90::grouped {

static const Register<GemmKernel> registered{
    kernel_of<Dequantizing<__nv_bfloat16, WeightFormat::kFp8>>(),
    kernel_of<Dequantizing<__nv_bfloat16, WeightFormat::kFp8, true>>(),
    kernel_of<Dequantizing<__nv_bfloat16, WeightFormat::kNvfp4>>(),
    kernel_of<Dequantizing<__half, WeightFormat::kFp8>>(),
    kernel_of<Dequantizing<__half, WeightFormat::kFp8, true>>(),
    kernel_of<Dequantizing<__half, WeightFormat::kNvfp4>>(),
    kernel_of<Dequantizing<__nv_bfloat16, WeightFormat::kMxfp4>>()};

}  // namespace gmg::sm90::grouped
