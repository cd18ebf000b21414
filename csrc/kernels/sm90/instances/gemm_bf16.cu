#include "kernels/sm90/instances/families.cuh"

namespace gmg::sm90::gemm {
static const Instances<Plain<Bf16, Dense, 192, kPingPong>, Plain<Bf16, Dense, 256, kCooperative>>
    registered;
}
