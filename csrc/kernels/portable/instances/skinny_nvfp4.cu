#include "kernels/portable/skinny_gemm/kernel.cuh"
#include "kernels/shared/formats/fp4.cuh"

namespace gmg {

static const RegisterSkinnyFormat<Nvfp4> registered("nvfp4");

}  // namespace gmg
