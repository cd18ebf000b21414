#include "kernels/sm90/gemm/kernel.cuh"

namespace gmg::sm90::grouped {

static const Register<GemmKernel> registered{kernel_of<PingPong<__half>>(),
                                             kernel_of<Cooperative<__half>>()};

}  // namespace gmg::sm90::grouped
