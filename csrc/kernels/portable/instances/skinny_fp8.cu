#include "kernels/portable/skinny_gemm/kernel.cuh"
#include "kernels/shared/formats/fp8.cuh"

namespace gmg {

static const RegisterSkinnyFormat<Fp8> registered("fp8");

}  // namespace gmg
