#include "ops/gemm/validate.h"

#include <utility>

#include "common/check.h"

namespace gmg {
namespace {

// Only an axis of more than one element has a stride that matters.
int64_t stride_of(const Tensor& tensor, int axis) {
  return tensor.size(axis) > 1 ? tensor.stride(axis) : 0;
}

Operand operand_of(const Tensor& tensor, int row_axis, int k_axis) {
  const int64_t size = size_of(tensor.dtype);
  return {tensor.as<uint8_t>(), tensor.dim() == 3 ? size * stride_of(tensor, 0) : 0,
          size * stride_of(tensor, row_axis), size * stride_of(tensor, k_axis),
          tensor.is_contiguous_along(k_axis)};
}

// The rows of `a` are x and the columns of `b` are w, unless `offs` splits those columns.
bool is_swapped(const Tensor& a, const Tensor& b) { return a.dim() == 3 && b.dim() == 2; }

// Checks all but dtypes and layouts.
GemmProblem check_shapes(const Tensor& a, const Tensor& b, const std::optional<Tensor>& offs,
                         const std::optional<Tensor>& bias, const Tensor& out) {
  require(a.dim() == 2 || a.dim() == 3, a.name, "shape must be [M, K] or [G, M, K]; got ", a.sizes);
  require(b.dim() == 2 || b.dim() == 3, b.name, "shape must be [K, N] or [G, K, N]; got ", b.sizes);
  require(b.size(-2) == a.size(-1), b.name, "K must equal a's K = ", a.size(-1), "; got shape ",
          b.sizes);
  GemmProblem p{};
  if (a.dim() == 3 && b.dim() == 3) {
    require(!offs, "offs", "must be None where a and b both have three axes; got a tensor");
    require(b.size(0) == a.size(0), b.name, "must have a's G = ", a.size(0), " groups; got shape ",
            b.sizes);
    p.split = Split::kNone, p.groups = require_experts(a.size(0), a.name, "groups");
  } else {
    require(offs.has_value(), "offs", "must be a tensor where a or b has two axes; got None");
    require_dtype(*offs, {DType::kInt32, DType::kInt64});
    require_dim(*offs, 1, "[G]");
    p.split = a.dim() == b.dim() ? Split::kK : Split::kRows;
    if (p.split == Split::kRows) require_shape(*offs, {(a.dim() == 3 ? a : b).size(0)}, "[G]");
    p.groups = require_experts(offs->size(0), offs->name, "groups");
    p.sizes = Array(offs), p.cumulative = true;
  }
  const int m = p.rows = require_int(a.size(-2), a.name, "M"),
            n = p.n = require_int(b.size(-1), b.name, "N");
  p.k = require_int(a.size(-1), a.name, "K");
  require_int(p.out_rows(), a.name, "G times M");
  if (p.split == Split::kRows) {
    require_shape(out, {m, n}, "[M, N]");
  } else {
    require_shape(out, {p.groups, m, n}, "[G, M, N]");
  }
  if (bias) {
    require(b.dim() == 3, bias->name, "needs b of shape [G, K, N]; got b of shape ", b.sizes);
    require_shape(*bias, {p.groups, n}, "[G, N]");
  }
  require_no_overlap(out, a, b, offs, bias);

  p.dtype = a.dtype, p.bias = Array(bias), p.out = Array(out);
  p.x = operand_of(a, -2, -1), p.w = operand_of(b, -1, -2);
  p.out_row_stride = n, p.out_n_stride = 1;
  if (is_swapped(a, b))
    std::swap(p.x, p.w), std::swap(p.rows, p.n), std::swap(p.out_row_stride, p.out_n_stride);
  return p;
}

void check_row_scales(GemmProblem& p, const Tensor& a, const Tensor& b, const Tensor& scale_a,
                      const Tensor& scale_b) {
  const auto check = [&](const Tensor& scale, const Tensor& of, int64_t size, const char* axis) {
    if (p.split == Split::kK)
      return require_shape(scale, {p.groups * size}, concat("[G * ", axis, "]").c_str());
    if (of.dim() == 3)
      return require_shape(scale, {p.groups, size}, *axis == 'M' ? "[G, M]" : "[G, N]");
    require_shape(scale, {size}, *axis == 'M' ? "[M]" : "[N]");
  };
  check(scale_a, a, a.size(-2), "M");
  check(scale_b, b, b.size(-1), "N");
  p.x_scale.data = (is_swapped(a, b) ? scale_b : scale_a).as<float>();
  p.w_scale = {(is_swapped(a, b) ? scale_a : scale_b).as<float>(), p.n, 1, 0};
}

void check_block_scales(GemmProblem& p, const Tensor& scale_a, const Tensor& scale_b) {
  const int across = ceil_div(p.k, kFp8Block);
  require_shape(scale_a, {p.rows, across}, "[M, ceil(K / 128)]");
  require_shape(scale_b, {p.groups, across, ceil_div(p.n, kFp8Block)},
                "[G, ceil(K / 128), ceil(N / 128)]");
  p.x_blocks = {scale_a.as<float>(), 0, scale_a.stride(0), scale_a.stride(1)};
  p.w_blocks = {scale_b.as<float>(), scale_b.stride(0), scale_b.stride(2), scale_b.stride(1)};
}

void check_small_layouts(const std::optional<Tensor>& offs, const std::optional<Tensor>& bias,
                         const Tensor& out) {
  require_contiguous(offs, 1);
  require_contiguous(bias, 1);
  require_contiguous(out, 1);
}

}  // namespace

GemmProblem validate_grouped_mm(const Tensor& a, const Tensor& b, const std::optional<Tensor>& offs,
                                const std::optional<Tensor>& bias, const Tensor& out) {
  require_dtype(a, {DType::kBFloat16, DType::kFloat16});
  require_dtype(b, {a.dtype});
  if (bias) require_dtype(*bias, {a.dtype, DType::kFloat32});
  require_dtype(out, {a.dtype, DType::kFloat32});
  const GemmProblem p = check_shapes(a, b, offs, bias, out);

  for (const Tensor* operand : {&a, &b}) {
    require_layout(operand->is_contiguous_along(-1) || operand->is_contiguous_along(-2), *operand,
                   "one of the last two axes must be contiguous");
  }
  check_small_layouts(offs, bias, out);
  return p;
}

GemmProblem validate_scaled_grouped_mm(const Tensor& a, const Tensor& b, const Tensor& scale_a,
                                       const Tensor& scale_b, const std::optional<Tensor>& offs,
                                       const std::optional<Tensor>& bias, bool use_fast_accum,
                                       const Tensor& out) {
  for (const Tensor* operand : {&a, &b}) require_dtype(*operand, {DType::kE4M3});
  for (const Tensor* scale : {&scale_a, &scale_b}) require_dtype(*scale, {DType::kFloat32});
  if (bias) require_float(*bias);
  require_float(out);
  GemmProblem p = check_shapes(a, b, offs, bias, out);
  const bool blocks = a.dim() == 2 && b.dim() == 3 && scale_a.dim() == 2;
  blocks ? check_block_scales(p, scale_a, scale_b) : check_row_scales(p, a, b, scale_a, scale_b);
  p.promotes = blocks || !use_fast_accum;
  require_no_overlap(out, scale_a, scale_b);

  require_layout(a.is_contiguous_along(-1), a, "K must be contiguous");
  require_layout(b.is_contiguous_along(-2), b, "K must be contiguous");
  if (!blocks) require_contiguous(scale_a, 4), require_contiguous(scale_b, 4);
  check_small_layouts(offs, bias, out);
  return p;
}

}  // namespace gmg
