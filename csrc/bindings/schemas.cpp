// The raw operators. A schema lists the arguments of its validator, in order.

#include "bindings/op.h"
#include "plan/nvfp4_tiles.h"
#include "plan/quantize.h"

namespace gmg {

void define_ops() {
  define_op<validate_tiles, run_tiles>(
      "grouped_nvfp4_gemm_bf16_out",
      "Tensor input, Tensor weight, Tensor input_scale, Tensor weight_scale, Tensor alpha, "
      "Tensor tile_expert, int tile_rows, int input_scale_stride, int? weight_stride, "
      "int? weight_scale_stride, Tensor(a!) out, bool zero_skipped=False");
  define_op<validate_quantize_nvfp4, quantize_nvfp4>(
      "quantize_nvfp4_out",
      "Tensor x, Tensor(a!) packed, Tensor(b!) scales, Tensor(c!) global_scale, "
      "bool find_global_scale");
}

}  // namespace gmg
