#include "kernels/nvfp4_layout.h"
#include "ops/quantize/quantize.h"
#include "ops/weights.h"

namespace gmg {

Nvfp4QuantizeProblem validate_quantize_nvfp4(const Tensor& x, const Tensor& packed,
                                             const Tensor& scales, const Tensor& global_scale,
                                             bool find_global_scale) {
  require_float(x);
  require_dtype(packed, {DType::kUInt8, DType::kE2M1x2});
  require_dtype(scales, {DType::kUInt8, DType::kE4M3});
  require_dtype(global_scale, {DType::kFloat32});
  require(x.dim() == 2 || x.dim() == 3, x.name, "shape must be [rows, K] or [E, rows, K]; got ",
          x.sizes);
  const int matrices = x.dim() == 3 ? require_int(x.size(0), x.name, "E") : 1;
  const int rows = require_int(x.size(-2), x.name, "the number of rows");
  const int k = require_int(x.size(-1), x.name, "K");
  require(k % nvfp4::kBlock == 0, x.name,
          "NVFP4 stores a scale for each 16 values, so K must be a multiple of 16; got K = ", k);
  const int64_t bytes = nvfp4::swizzled_bytes(rows, k);
  if (x.dim() == 2) {
    require_shape(packed, {rows, k / 2}, "[rows, K/2]");
    require_shape(scales, {bytes}, "[bytes]");
    require(global_scale.numel() == 1, global_scale.name, "must hold one value; got shape ",
            global_scale.sizes);
  } else {
    require_shape(packed, {matrices, rows, k / 2}, "[E, rows, K/2]");
    require_shape(scales, {matrices, bytes}, "[E, bytes]");
    require_shape(global_scale, {matrices}, "[E]");
  }

  for (const Tensor* tensor : {&x, &packed, &scales}) require_contiguous(*tensor);
  require_contiguous(global_scale, 4);
  return {x.data,
          x.dtype,
          packed.as<uint8_t>(),
          scales.as<uint8_t>(),
          global_scale.as<float>(),
          matrices,
          rows,
          k,
          find_global_scale};
}

Fp8QuantizeProblem validate_quantize_fp8(const Tensor& x, std::optional<int64_t> block,
                                         const Tensor& data, const Tensor& scales, bool saturate) {
  require_float(x);
  require_dtype(data, {DType::kE4M3});
  require_dtype(scales, {DType::kFloat32});
  const int rows = require_rows(x, "[..., K]"), k = require_int(x.size(-1), x.name, "K");
  require(block.value_or(1) >= 1, "block", "must be positive or None; got ", block.value_or(1));
  const int group = std::min<int64_t>(block.value_or(k), k),
            blocks = block ? ceil_div(k, std::max(group, 1)) : 1;
  require_shape(data, x.sizes, "that of x");
  if (block) {
    require_shape_like(scales, x, blocks, "[..., ceil(K / block)]");
  } else {
    require_shape(scales, Shape(x.sizes.data(), x.dim() - 1), "that of x, less K");
  }
  for (const Tensor* tensor : {&x, &data, &scales}) require_contiguous(*tensor, 1);
  return {x.data, x.dtype, data.data, scales.as<float>(), rows, k, group, blocks, saturate};
}

Fp8QuantizeProblem validate_round_through_fp8(const Tensor& x, int64_t block, const Tensor& out) {
  require_dtype(x, {DType::kBFloat16, DType::kFloat16});
  const int rows = require_rows(x, "[..., K]");
  require(block >= 1, "block", "must be positive; got ", block);
  require_dtype(out, {x.dtype});
  require_shape(out, x.sizes, "that of x");
  require_contiguous(x, 1);
  require_contiguous(out, 1);
  const int k = require_int(x.size(-1), x.name, "K");
  return {x.data, x.dtype, out.data, nullptr, rows, k, int(std::min<int64_t>(block, k))};
}

BlockQuantize validate_quantize_blocks(const Tensor& weight, const Tensor& data,
                                       const Tensor& scales) {
  require_dtype(weight, {DType::kBFloat16, DType::kFloat16});
  const Operand w = WeightArguments{weight}.check(weight.dtype);
  require_dtype(data, {DType::kE4M3});
  require_dtype(scales, {DType::kFloat32});
  require_shape(data, weight.sizes, "that of weight");
  require_shape(scales, {w.groups, 1, ceil_div(w.rows, kFp8Block), ceil_div(w.k, kFp8Block)},
                "[E, 1, ceil(N / 128), ceil(K / 128)]");
  require_contiguous(data), require_contiguous(scales, 4);
  return {w, weight.dtype, data.as<uint8_t>(), w.k, scales.as<float>()};
}

}  // namespace gmg
