#include "kernels/shared/formats/mxfp4.cuh"
#include "kernels/sm90/instances/families.cuh"

namespace gmg::sm90::gemm {
static const Instances<Transposed<Bf16, Mxfp4, 160>, Transposed<__half, Mxfp4, 160>> registered;
}
