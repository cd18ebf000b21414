#include "formats/dense.cuh"
#include "portable/expert_gemm.cuh"

namespace gmg {

static const RegisterExpertFormat<Dense<false>> registered("dense");

}  // namespace gmg
