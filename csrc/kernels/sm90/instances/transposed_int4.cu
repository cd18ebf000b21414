#include "kernels/shared/formats/int4.cuh"
#include "kernels/sm90/instances/families.cuh"

namespace gmg::sm90::gemm {
static const Instances<Transposed<Bf16, Int4, 160>, Transposed<__half, Int4, 160>> registered;
}
