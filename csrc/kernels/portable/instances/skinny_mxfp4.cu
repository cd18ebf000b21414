#include "kernels/portable/skinny_gemm/kernel.cuh"
#include "kernels/shared/formats/mxfp4.cuh"

static const gmg::RegisterPortableSkinny<gmg::Mxfp4> registered;
