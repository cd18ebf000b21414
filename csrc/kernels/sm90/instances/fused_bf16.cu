#include "kernels/sm90/instances/families.cuh"

namespace gmg::sm90::gemm {
static const Instances<Fused<Bf16>, WeightGradient<Bf16>> registered;
}
