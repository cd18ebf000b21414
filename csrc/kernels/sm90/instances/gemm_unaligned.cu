#include "kernels/sm90/instances/families.cuh"

namespace gmg::sm90::gemm {
static const Instances<Converting<Bf16, Dense, 128>, Converting<__half, Dense, 128>,
                       Converting<E4m3, Fp8, 128>, Converting<E4m3, Fp8, 128, true>>
    registered;
}
