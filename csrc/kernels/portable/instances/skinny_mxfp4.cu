#include "kernels/portable/skinny_gemm/kernel.cuh"
#include "kernels/shared/formats/fp4.cuh"

namespace gmg {

static const RegisterSkinnyFormat<Mxfp4> registered("mxfp4");

}  // namespace gmg
