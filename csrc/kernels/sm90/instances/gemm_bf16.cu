#include "kernels/sm90/gemm/kernel.cuh"

namespace gmg::sm90::grouped {

static const Register<GemmKernel> registered{kernel_of<PingPong<__nv_bfloat16>>(),
                                             kernel_of<Cooperative<__nv_bfloat16>>()};

}  // namespace gmg::sm90::grouped
