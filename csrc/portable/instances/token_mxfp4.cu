#include "portable/token_layer.cuh"

namespace gmg {

static const RegisterTokenFormat<Fp4Piece<WeightFormat::kMxfp4>> registered("mxfp4");

}  // namespace gmg
