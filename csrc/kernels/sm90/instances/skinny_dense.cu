#include "kernels/shared/formats/dense.cuh"
#include "kernels/sm90/skinny_gemm/kernel.cuh"

namespace gmg::sm90::skinny {

static const RegisterSkinnyFormat<Dense<false>> registered("dense");

}  // namespace gmg::sm90::skinny
