#include "sm90/grouped/kernel.cuh"

namespace gmg::sm90::grouped {

static const Register<GemmKernel> registered{kernel_of<Alternating<__nv_bfloat16>>(),
                                             kernel_of<Sharing<__nv_bfloat16>>()};

}  // namespace gmg::sm90::grouped
