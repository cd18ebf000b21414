#include "formats/fp4.cuh"
#include "portable/expert_gemm.cuh"

namespace gmg {

static const RegisterExpertFormat<Nvfp4> registered("nvfp4");

}  // namespace gmg
