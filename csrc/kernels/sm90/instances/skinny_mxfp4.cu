#include "kernels/shared/formats/mxfp4.cuh"
#include "kernels/sm90/skinny_gemm/kernel.cuh"

static const gmg::sm90::skinny::RegisterSkinny<gmg::Mxfp4> registered;
