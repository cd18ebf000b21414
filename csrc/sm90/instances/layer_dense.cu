#include "formats/dense.cuh"
#include "sm90/layer_gemm.cuh"

namespace gmg::sm90 {

static const RegisterLayerFormat<Dense<false>> registered("dense");

}  // namespace gmg::sm90
