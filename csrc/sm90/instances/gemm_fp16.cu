#include "sm90/grouped/kernel.cuh"

namespace gmg::sm90::grouped {

static const Register<GemmKernel> registered{kernel_of<Alternating<__half>>(),
                                             kernel_of<Sharing<__half>>()};

}  // namespace gmg::sm90::grouped
