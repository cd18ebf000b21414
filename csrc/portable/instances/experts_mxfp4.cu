#include "formats/fp4.cuh"
#include "portable/expert_gemm.cuh"

namespace gmg {

static const RegisterExpertFormat<Mxfp4> registered("mxfp4");

}  // namespace gmg
