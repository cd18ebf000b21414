#include "kernels/shared/formats/nvfp4.cuh"
#include "kernels/sm90/instances/families.cuh"

namespace gmg::sm90::gemm {
static const Instances<FusedNarrow<Bf16, Nvfp4>, FusedDequant<Bf16, Nvfp4, 144>,
                       FusedNarrow<__half, Nvfp4>, FusedDequant<__half, Nvfp4, 144>,
                       FusedNarrow<Bf16, Nvfp4::RaggedForm>, FusedNarrow<__half, Nvfp4::RaggedForm>>
    registered;
}
