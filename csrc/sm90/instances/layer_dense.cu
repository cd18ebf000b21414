#include "formats/dense.cuh"
#include "sm90/layer/kernel.cuh"

namespace gmg::sm90::layer {

static const RegisterLayerFormat<Dense<false>> registered("dense");

}  // namespace gmg::sm90::layer
