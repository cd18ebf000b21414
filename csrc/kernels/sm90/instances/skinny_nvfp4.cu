#include "kernels/shared/formats/nvfp4.cuh"
#include "kernels/sm90/skinny_gemm/kernel.cuh"

static const gmg::sm90::skinny::RegisterSkinny<gmg::Nvfp4> registered;
