#include "kernels/sm90/instances/families.cuh"

namespace gmg::sm90::gemm {
static const Instances<Transposed<Bf16, Fp8, 128>, Transposed<__half, Fp8, 128>> registered;
}
