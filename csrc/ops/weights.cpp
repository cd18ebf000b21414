#include "ops/weights.h"

#include <bit>

namespace gmg {
namespace {

bool holds(const Tensor& tensor, DType dtype) {
  if (dtype == DType::kBFloat16)
    return tensor.dtype == dtype || tensor.dtype == DType::kFloat16 ||
           tensor.dtype == DType::kFloat32;
  return tensor.dtype == dtype ||
         (tensor.dtype == DType::kUInt8 && (dtype == DType::kE2M1x2 || dtype == DType::kE8M0));
}

const QuantSpec& quantized_spec(const Tensor& data, const OptionalTensor& scale) {
  for (const QuantSpec& spec : kQuantSpecs) {
    if (spec.is_quantized() && holds(data, spec.element) &&
        (scale ? holds(*scale, spec.scale) : spec.has_block_scales()))
      return spec;
  }
  std::string formats;
  bool known = false;
  for (const QuantSpec& spec : kQuantSpecs) {
    if (!spec.is_quantized()) continue;
    formats += concat(formats.empty() ? "" : ", or ", spec.element, " with scales in ",
                      spec.has_float_scales() ? "BF16, FP16 or FP32" : concat(spec.scale));
    known |= scale && holds(data, spec.element);
  }
  const Tensor& wrong = known ? *scale : data;
  throw BadArgument(concat(wrong.name, ": dtype must be that of a quantised weight: ", formats,
                           "; got ", wrong.dtype));
}

void check_float_scales(const Tensor& scale, Operand& w) {
  constexpr const char* kForm =
      "[E, N, groups], or [E, N, groups, 2] with zero points, for groups of 32, 64, 128 or K";
  const bool zero_points = scale.dim() == 4;
  if (!zero_points) require_dim(scale, 3, kForm);
  int log_values = 5;
  while (log_values <= 7 && scale.size(2) << log_values != w.k) ++log_values;
  const int64_t groups = log_values <= 7 ? scale.size(2) : 1, bytes = size_of(scale.dtype)
                                                                      << zero_points;
  zero_points ? require_shape(scale, {w.groups, w.rows, groups, 2}, kForm)
              : require_shape(scale, {w.groups, w.rows, groups}, kForm);
  w.scale_groups = {int(groups * bytes), uint8_t(groups == 1 ? 31 : log_values),
                    uint8_t(std::countr_zero(uint64_t(bytes))), scale.dtype == DType::kBFloat16,
                    scale.dtype == DType::kFloat32};
}

void check_scale(const Tensor& scale, const Tensor& data, Operand& w) {
  w.scale = scale.as<uint8_t>();
  if (w.spec.has_float_scales()) return check_float_scales(scale, w);
  if (const int group = w.spec.group_k()) {
    w.scale_groups = {w.k / group, uint8_t(std::countr_zero(unsigned(group)))};
    require(w.k % group == 0, data.name, w.spec.name, " stores a scale for each ", group,
            " values, so K must be a multiple of ", group, "; got K = ", w.k);
    return require_shape(scale, {w.groups, w.rows, w.k / group},
                         "[E, N, K / values for each scale]");
  }
  constexpr const char* kForm =
      "[E, parts, ceil(N / parts / 128), ceil(K / 128)], with 1 or 2 parts";
  require_dim(scale, 4, kForm);
  const int parts = scale.size(1) == 2 && w.rows % 2 == 0 ? 2 : 1;
  w.scale_rows = w.rows / parts;
  const int64_t down = ceil_div(w.scale_rows, w.spec.block_rows),
                across = ceil_div(w.k, w.spec.block_k);
  require_shape(scale, {w.groups, parts, down, across}, kForm);
  w.set_block_scales(scale.data, parts * down * across, across, 1);
}

}  // namespace

Operand WeightArguments::check(DType x_dtype) const {
  require(scale || row_scale || data.dtype == x_dtype, data.name,
          "dtype must be that of the activations, ", x_dtype,
          ", unless it is a quantised weight with its scales; got ", data.dtype);
  const QuantSpec& spec = scale || row_scale ? quantized_spec(data, scale) : spec_of(x_dtype);
  require_dim(data, 3, "[E, N, K]");
  require_experts(data.size(0), data.name);
  require_int(data.size(1), data.name, "N");
  Operand w = Operand::of(data, 1, 2);
  w.spec = spec,
  w.k = require_int(data.size(2) * (8 * size_of(data.dtype) / spec.bits), data.name, "K");
  if (scale) check_scale(*scale, data, w);
  if (row_scale) {
    require_dtype(*row_scale, {DType::kFloat32});
    constexpr const char* kForm = "[E, 1], [E, 2] or [E, N]";
    require_dim(*row_scale, 2, kForm);
    const int64_t count = row_scale->size(1);
    w.row_scales = count == 1 || (count == 2 && w.rows % 2 == 0) ? count : w.rows;
    require_shape(*row_scale, {w.groups, w.row_scales}, kForm);
    w.row_scale = row_scale->as<float>();
    if (w.rows > 0) w.rows_per_scale = Divisor(w.rows / w.row_scales);
  }
  require_layout(w.k_major || (!spec.is_quantized() && data.is_contiguous_along(1)), data,
                 "K must be contiguous, or for 16-bit weights N");
  require_contiguous(scale, 4);
  require_contiguous(row_scale, 4);
  return w;
}

}  // namespace gmg
