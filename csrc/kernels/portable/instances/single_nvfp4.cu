#include "kernels/portable/single_kernel/kernel.cuh"
#include "kernels/shared/formats/nvfp4.cuh"

static const gmg::RegisterSingle<gmg::Fp4RegisterTile<gmg::Nvfp4>> registered;
