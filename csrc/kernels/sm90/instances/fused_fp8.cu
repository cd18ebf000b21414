#include "kernels/sm90/instances/families.cuh"

namespace gmg::sm90::gemm {
// Block scales need registers for each stage's own sums, so these tiles are narrow.
static const Instances<FusedFp8, FusedDequant<Bf16, Fp8, 64>, FusedDequant<Bf16, Fp8, 96>,
                       FusedDequant<__half, Fp8, 64>, FusedDequant<__half, Fp8, 96>>
    registered;
}  // namespace gmg::sm90::gemm
