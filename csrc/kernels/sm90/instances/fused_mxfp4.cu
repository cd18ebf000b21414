#include "kernels/shared/formats/mxfp4.cuh"
#include "kernels/sm90/instances/families.cuh"

namespace gmg::sm90::gemm {
static const Instances<FusedNarrow<Bf16, Mxfp4>, FusedDequant<Bf16, Mxfp4, 144>,
                       FusedNarrow<__half, Mxfp4>, FusedDequant<__half, Mxfp4, 144>>
    registered;
}
