#include "kernels/shared/formats/dense.cuh"
#include "kernels/shared/formats/fp8.cuh"
#include "kernels/shared/formats/int4.cuh"
#include "kernels/shared/formats/mxfp4.cuh"
#include "kernels/shared/formats/nvfp4.cuh"
#include "kernels/sm90/strip_gemm/kernel.cuh"

namespace gmg::sm90 {
template <class... Formats>
static Register<GemmKernel> strips_of() {
  return {strip_kernel<__nv_bfloat16, Formats>()..., strip_kernel<__half, Formats>()...};
}
static const auto registered = strips_of<Dense, Fp8, Nvfp4, Mxfp4, Int4>();
}  // namespace gmg::sm90
