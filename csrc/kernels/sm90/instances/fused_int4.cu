#include "kernels/shared/formats/int4.cuh"
#include "kernels/sm90/instances/families.cuh"

namespace gmg::sm90::gemm {
static const Instances<FusedNarrow<Bf16, Int4>, FusedDequant<Bf16, Int4, 144>,
                       FusedNarrow<__half, Int4>, FusedDequant<__half, Int4, 144>>
    registered;
}
