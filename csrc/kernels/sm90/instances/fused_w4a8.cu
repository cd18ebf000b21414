#include "kernels/shared/formats/int4.cuh"
#include "kernels/shared/formats/mxfp4.cuh"
#include "kernels/sm90/instances/families.cuh"

namespace gmg::sm90::gemm {
static const Instances<FusedW4a8<Mxfp4>, FusedW4a8<Int4>> registered;
}
