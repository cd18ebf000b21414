#include "kernels/portable/single_kernel/kernel.cuh"

namespace gmg {

static const RegisterSingleFormat<Fp4RegisterTile<WeightFormat::kNvfp4>> registered("nvfp4");

}  // namespace gmg
