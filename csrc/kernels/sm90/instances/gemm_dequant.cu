#include "kernels/shared/formats/int4.cuh"
#include "kernels/shared/formats/mxfp4.cuh"
#include "kernels/shared/formats/nvfp4.cuh"
#include "kernels/sm90/instances/families.cuh"

namespace gmg::sm90::gemm {
static const Instances<Converting<Bf16, Fp8, 192>, Converting<Bf16, Fp8, 128, true>,
                       Converting<Bf16, Nvfp4, 192>, Converting<__half, Fp8, 192>,
                       Converting<__half, Fp8, 128, true>, Converting<__half, Nvfp4, 192>,
                       Converting<Bf16, Mxfp4, 192>, Converting<Bf16, Int4, 192>,
                       Converting<__half, Int4, 192>>
    registered;
}
