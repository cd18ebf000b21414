#include "kernels/sm90/gemm/fused_kernel.cuh"

namespace gmg::sm90::fused {

static const Register<FusedKernel> registered{kernel_of<Rows<__nv_bfloat16>>(),
                                              kernel_of<GradientShape<__nv_bfloat16>>()};

}  // namespace gmg::sm90::fused
