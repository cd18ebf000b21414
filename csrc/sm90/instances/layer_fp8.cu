#include "formats/fp8.cuh"
#include "sm90/layer/kernel.cuh"

namespace gmg::sm90::layer {

static const RegisterLayerFormat<Fp8> registered("fp8");

}  // namespace gmg::sm90::layer
