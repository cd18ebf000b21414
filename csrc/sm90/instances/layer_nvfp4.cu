#include "formats/fp4.cuh"
#include "sm90/layer/kernel.cuh"

namespace gmg::sm90::layer {

static const RegisterLayerFormat<Nvfp4> registered("nvfp4");

}  // namespace gmg::sm90::layer
