#include "formats/fp4.cuh"
#include "sm90/layer_gemm.cuh"

namespace gmg::sm90 {

static const RegisterLayerFormat<Mxfp4> registered("mxfp4");

}  // namespace gmg::sm90
