#include "kernels/portable/gemm/kernel.cuh"

namespace gmg::portable {
static const Register<GemmKernel> registered{kernel_of<DenseMainloop<__nv_bfloat16>>(),
                                             kernel_of<DenseMainloop<__half>>()};
}
