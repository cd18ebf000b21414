#include "kernels/portable/skinny_gemm/kernel.cuh"
#include "kernels/shared/formats/int4.cuh"

static const gmg::RegisterPortableSkinny<gmg::Int4> registered;
