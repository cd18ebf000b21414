#include "kernels/portable/gemm/kernel.cuh"

namespace gmg::portable {
static const Register<GemmKernel> registered{kernel_of<DequantMainloop<__nv_bfloat16, Fp8>>(),
                                             kernel_of<DequantMainloop<__half, Fp8>>(),
                                             kernel_of<DequantMainloop<__nv_fp8_e4m3, Fp8>>()};
}
