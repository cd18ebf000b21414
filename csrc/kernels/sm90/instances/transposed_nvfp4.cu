#include "kernels/shared/formats/nvfp4.cuh"
#include "kernels/sm90/instances/families.cuh"

namespace gmg::sm90::gemm {
static const Instances<Transposed<Bf16, Nvfp4, 160>, Transposed<__half, Nvfp4, 160>> registered;
}
