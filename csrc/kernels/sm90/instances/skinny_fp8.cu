#include "kernels/shared/formats/fp8.cuh"
#include "kernels/sm90/skinny_gemm/kernel.cuh"

namespace gmg::sm90::skinny {

static const RegisterSkinnyFormat<Fp8> registered("fp8");

}  // namespace gmg::sm90::skinny
