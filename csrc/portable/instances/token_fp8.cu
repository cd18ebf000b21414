#include "portable/token_layer.cuh"

namespace gmg {

static const RegisterTokenFormat<Fp8Piece> registered("fp8");

}  // namespace gmg
