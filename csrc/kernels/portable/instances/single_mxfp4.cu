#include "kernels/portable/single_kernel/kernel.cuh"
#include "kernels/shared/formats/mxfp4.cuh"

static const gmg::RegisterSingle<gmg::Fp4RegisterTile<gmg::Mxfp4>> registered;
