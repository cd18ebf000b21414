#include "kernels/sm90/instances/families.cuh"

namespace gmg::sm90::gemm {
static const Instances<FusedFp8, FusedDequant<Bf16, Fp8, 64>, FusedDequant<Bf16, Fp8, 144>,
                       FusedDequant<__half, Fp8, 64>, FusedDequant<__half, Fp8, 144>>
    registered;
}
