#include "formats/fp8.cuh"
#include "sm90/layer_gemm.cuh"

namespace gmg::sm90 {

static const RegisterLayerFormat<Fp8> registered("fp8");

}  // namespace gmg::sm90
