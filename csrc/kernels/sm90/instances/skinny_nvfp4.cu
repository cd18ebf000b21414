#include "kernels/shared/formats/fp4.cuh"
#include "kernels/sm90/skinny_gemm/kernel.cuh"

namespace gmg::sm90::skinny {

static const RegisterSkinnyFormat<Nvfp4> registered("nvfp4");

}  // namespace gmg::sm90::skinny
