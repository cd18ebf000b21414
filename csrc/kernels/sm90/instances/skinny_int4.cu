#include "kernels/shared/formats/int4.cuh"
#include "kernels/sm90/skinny_gemm/kernel.cuh"

static const gmg::sm90::skinny::RegisterSkinny<gmg::Int4> registered;
