#include "formats/fp8.cuh"
#include "portable/expert_gemm.cuh"

namespace gmg {

static const RegisterExpertFormat<Fp8> registered("fp8");

}  // namespace gmg
