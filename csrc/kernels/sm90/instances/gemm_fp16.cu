#include "kernels/sm90/instances/families.cuh"

namespace gmg::sm90::gemm {
static const Instances<Plain<__half, Dense, 192, kPingPong>,
                       Plain<__half, Dense, 256, kCooperative>>
    registered;
}
