#include "formats/fp4.cuh"
#include "sm90/layer/kernel.cuh"

namespace gmg::sm90::layer {

static const RegisterLayerFormat<Mxfp4> registered("mxfp4");

}  // namespace gmg::sm90::layer
