#include "kernels/portable/single_kernel/kernel.cuh"
#include "kernels/shared/formats/fp8.cuh"

static const gmg::RegisterSingle<gmg::Fp8RegisterTile> registered;
