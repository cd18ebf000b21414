#include "kernels/sm90/gemm/fused_kernel.cuh"

namespace gmg::sm90::fused {

static const Register<FusedKernel> registered{kernel_of<Rows<__half>>(),
                                              kernel_of<GradientShape<__half>>()};

}  // namespace gmg::sm90::fused
