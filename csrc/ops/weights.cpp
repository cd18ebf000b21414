#include "ops/weights.h"

#include "common/check.h"
#include "common/math.h"

namespace gmg {
namespace {

WeightFormat format_of(const WeightArguments& w) {
  if (w.data.dtype == DType::kE4M3) return WeightFormat::kFp8;
  if (size_of(w.data.dtype) == 2) {
    return w.data.is_contiguous_along(2) ? WeightFormat::kDense : WeightFormat::kTransposed;
  }
  require_dtype(*w.scale, {DType::kE4M3, DType::kUInt8, DType::kE8M0});
  return w.scale->dtype == DType::kE4M3 ? WeightFormat::kNvfp4 : WeightFormat::kMxfp4;
}

// Returns the number of rows after which FP8's blocks start afresh.
int check_scale(const Tensor& scale, const Tensor& data, const Weights& w) {
  if (const int values = values_per_scale(w.format)) {
    require(w.k % values == 0, data.name, values == 16 ? "NVFP4" : "MXFP4",
            " stores a scale for each ", values, " values, so K must be a multiple of ", values,
            "; got K = ", w.k);
    require_shape(scale, {w.experts, w.n, w.k / values},
                  values == 16 ? "[E, N, K/16]" : "[E, N, K/32]");
    return w.n;
  }
  constexpr const char* kForm =
      "[E, parts, ceil(N / parts / 128), ceil(K / 128)], with 1 or 2 parts";
  require_dtype(scale, {DType::kFloat32});
  require_dim(scale, 4, kForm);
  const int parts = scale.size(1) == 2 && w.n % 2 == 0 ? 2 : 1;
  require_shape(
      scale, {w.experts, parts, ceil_div(w.n / parts, kFp8Block), ceil_div(w.k, kFp8Block)}, kForm);
  return w.n / parts;
}

}  // namespace

Weights WeightArguments::check(DType x_dtype) const {
  if (!scale && !row_scale) {
    require(data.dtype == x_dtype, data.name, "dtype must be that of the activations, ", x_dtype,
            ", unless it is a quantised weight with its scales; got ", data.dtype);
  } else if (scale) {
    require_dtype(data, {DType::kE4M3, DType::kUInt8, DType::kE2M1x2});
  } else {
    require_dtype(data, {DType::kE4M3});
  }
  require_dim(data, 3, "[E, N, K]");

  Weights w{};
  w.format = format_of(*this);
  w.experts = require_experts(data.size(0), data.name);
  w.n = w.scale_rows = require_int(data.size(1), data.name, "N");
  w.k = require_int(data.size(2) * (bits_of(w.format) == 4 ? 2 : 1), data.name, "K");
  const int line_axis = w.format == WeightFormat::kTransposed ? 2 : 1;
  const auto stride = [&](int axis) {
    return data.size(axis) > 1 ? data.stride(axis) * size_of(data.dtype) : 0;
  };
  w.data = data.as<uint8_t>(), w.expert_stride = stride(0), w.line_stride = stride(line_axis);
  if (scale) w.scale = scale->as<uint8_t>(), w.scale_rows = check_scale(*scale, data, w);
  if (row_scale) {
    require_dtype(*row_scale, {DType::kFloat32});
    constexpr const char* kForm = "[E, 1], [E, 2] or [E, N]";
    require_dim(*row_scale, 2, kForm);
    const int64_t count = row_scale->size(1);
    w.row_scales = count == 1 || (count == 2 && w.n % 2 == 0) ? count : w.n;
    require_shape(*row_scale, {w.experts, w.row_scales}, kForm);
    w.row_scale = row_scale->as<float>();
  }
  return w;
}

void WeightArguments::check_layout() const {
  require_layout(
      data.is_contiguous_along(2) || (size_of(data.dtype) == 2 && data.is_contiguous_along(1)),
      data, "K must be contiguous, or for 16-bit weights N");
  require_contiguous(scale, 4);
  require_contiguous(row_scale, 4);
}

void WeightArguments::check_no_overlap(const Tensor& written) const {
  require_no_overlap(written, data, scale, row_scale);
}

}  // namespace gmg
