#include "kernels/portable/single_kernel/kernel.cuh"

namespace gmg {

static const RegisterSingleFormat<Fp4RegisterTile<WeightFormat::kMxfp4>> registered("mxfp4");

}  // namespace gmg
