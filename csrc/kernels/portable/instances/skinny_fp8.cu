#include "kernels/portable/skinny_gemm/kernel.cuh"
#include "kernels/shared/formats/fp8.cuh"

static const gmg::RegisterPortableSkinny<gmg::Fp8> registered;
