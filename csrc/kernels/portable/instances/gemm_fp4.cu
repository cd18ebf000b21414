#include "kernels/portable/gemm/kernel.cuh"
#include "kernels/shared/formats/mxfp4.cuh"
#include "kernels/shared/formats/nvfp4.cuh"

namespace gmg::portable {
static const Register<GemmKernel> registered{kernel_of<DequantMainloop<__nv_bfloat16, Nvfp4>>(),
                                             kernel_of<DequantMainloop<__half, Nvfp4>>(),
                                             kernel_of<DequantMainloop<__nv_bfloat16, Mxfp4>>(),
                                             kernel_of<DequantMainloop<__half, Mxfp4>>()};
}
