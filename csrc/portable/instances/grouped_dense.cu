#include "portable/grouped/kernel.cuh"

namespace gmg::portable {

static const RegisterLoop<DenseLoop<__nv_bfloat16>> bf16;
static const RegisterLoop<DenseLoop<__half>> fp16;

}  // namespace gmg::portable
