#include "kernels/shared/formats/dense.cuh"
#include "kernels/sm90/skinny_gemm/kernel.cuh"

static const gmg::sm90::skinny::RegisterSkinny<gmg::Dense> registered;
