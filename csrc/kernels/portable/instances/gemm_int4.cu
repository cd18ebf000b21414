#include "kernels/portable/gemm/kernel.cuh"
#include "kernels/shared/formats/int4.cuh"

namespace gmg::portable {
static const Register<GemmKernel> registered{kernel_of<DequantMainloop<__nv_bfloat16, Int4>>(),
                                             kernel_of<DequantMainloop<__half, Int4>>()};
}
