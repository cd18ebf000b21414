#include "kernels/portable/skinny_gemm/kernel.cuh"
#include "kernels/shared/formats/nvfp4.cuh"

static const gmg::RegisterPortableSkinny<gmg::Nvfp4> registered;
