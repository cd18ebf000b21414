#include "kernels/portable/skinny_gemm/kernel.cuh"
#include "kernels/shared/formats/dense.cuh"

static const gmg::RegisterPortableSkinny<gmg::Dense> registered;
