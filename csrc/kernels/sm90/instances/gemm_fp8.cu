#include "kernels/sm90/instances/families.cuh"

namespace gmg::sm90::gemm {
static const Instances<Plain<E4m3, Fp8, 192, kPingPong>, Plain<E4m3, Fp8, 256, kCooperative>,
                       Promoting, BlockScaled>
    registered;
}
