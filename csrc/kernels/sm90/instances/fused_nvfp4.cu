#include "kernels/shared/formats/nvfp4.cuh"
#include "kernels/sm90/instances/families.cuh"

namespace gmg::sm90::gemm {
static const Instances<FusedDequant<Bf16, Nvfp4, 64>, FusedDequant<Bf16, Nvfp4, 144>,
                       FusedDequant<__half, Nvfp4, 64>, FusedDequant<__half, Nvfp4, 144>>
    registered;
}
