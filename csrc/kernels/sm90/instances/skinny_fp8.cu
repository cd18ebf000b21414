#include "kernels/shared/formats/fp8.cuh"
#include "kernels/sm90/skinny_gemm/kernel.cuh"

static const gmg::sm90::skinny::RegisterSkinny<gmg::Fp8> registered;
