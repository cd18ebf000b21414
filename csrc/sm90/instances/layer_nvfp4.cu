#include "formats/fp4.cuh"
#include "sm90/layer_gemm.cuh"

namespace gmg::sm90 {

static const RegisterLayerFormat<Nvfp4> registered("nvfp4");

}  // namespace gmg::sm90
