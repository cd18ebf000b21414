#include "kernels/portable/skinny_gemm/kernel.cuh"
#include "kernels/shared/formats/dense.cuh"

namespace gmg {

static const RegisterSkinnyFormat<Dense<true>> registered("transposed");

}  // namespace gmg
