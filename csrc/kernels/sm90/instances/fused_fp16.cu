#include "kernels/sm90/instances/families.cuh"

namespace gmg::sm90::gemm {
static const Instances<Fused<__half>, WeightGradient<__half>> registered;
}
