#include "kernels/sm90/instances/families.cuh"

namespace gmg::sm90::gemm {
static const Instances<Fp8WeightGradient> registered;
}
