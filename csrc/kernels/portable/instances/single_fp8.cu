#include "kernels/portable/single_kernel/kernel.cuh"

namespace gmg {

static const RegisterSingleFormat<Fp8RegisterTile> registered("fp8");

}  // namespace gmg
