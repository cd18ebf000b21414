#include "portable/token_layer.cuh"

namespace gmg {

static const RegisterTokenFormat<Fp4Piece<WeightFormat::kNvfp4>> registered("nvfp4");

}  // namespace gmg
