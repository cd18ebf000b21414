#include "sm90/grouped/kernel.cuh"

namespace gmg::sm90::grouped {

static const Register<GemmKernel> registered{
    kernel_of<Alternating<__nv_fp8_e4m3>>(), kernel_of<Sharing<__nv_fp8_e4m3>>(),
    kernel_of<Promoting<__nv_fp8_e4m3>>(), kernel_of<RowsFirst<__nv_fp8_e4m3>>()};

}  // namespace gmg::sm90::grouped
