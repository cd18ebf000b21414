#include "kernels/sm90/gemm/kernel.cuh"

namespace gmg::sm90::grouped {

static const Register<GemmKernel> registered{
    kernel_of<Gathering<__nv_bfloat16>>(), kernel_of<Gathering<__half>>(),
    kernel_of<Gathering<__nv_fp8_e4m3>>(), kernel_of<Gathering<__nv_fp8_e4m3, true>>()};

}  // namespace gmg::sm90::grouped
