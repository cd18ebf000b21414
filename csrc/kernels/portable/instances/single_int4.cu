#include "kernels/portable/single_kernel/kernel.cuh"

static const gmg::RegisterSingle<gmg::Int4RegisterTile<gmg::Int4>> registered;
