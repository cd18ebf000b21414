#include "kernels/sm90/gemm/kernel.cuh"

namespace gmg::sm90::grouped {

static const Register<GemmKernel> registered{
    kernel_of<PingPong<__nv_fp8_e4m3>>(), kernel_of<Cooperative<__nv_fp8_e4m3>>(),
    kernel_of<Promoting<__nv_fp8_e4m3>>(), kernel_of<Unswapped<__nv_fp8_e4m3>>()};

}  // namespace gmg::sm90::grouped
