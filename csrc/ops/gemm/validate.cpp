// Validation of the grouped GEMMs, which become one kind of problem.

#include "ops/gemm/gemm.h"

namespace gmg {
namespace {

// The rows of `a` are x and the columns of `b` are w, unless `offs` splits those columns.
bool is_swapped(const Tensor& a, const Tensor& b) { return a.dim() == 3 && b.dim() == 2; }

// Checks all but the dtypes, and the operands' layouts.
GemmProblem check_shapes(const Tensor& a, const Tensor& b, const OptionalTensor& offs,
                         const OptionalTensor& bias, const Tensor& out) {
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
  p.dtype = a.dtype, p.epilogue.bias = Array(bias), p.out = Array(out);
  p.x = Operand::of(a, -2, -1), p.w = Operand::of(b, -1, -2);
  p.out_row_stride = n, p.out_n_stride = 1;
  if (is_swapped(a, b))
    std::swap(p.x, p.w), std::swap(p.rows, p.n), std::swap(p.out_row_stride, p.out_n_stride);
  require_contiguous(offs, 1), require_contiguous(bias, 1), require_contiguous(out, 1);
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
  p.x.row_scale = (is_swapped(a, b) ? scale_b : scale_a).as<float>();
  p.w.row_scale = (is_swapped(a, b) ? scale_a : scale_b).as<float>(), p.w.row_scales = p.n;
  require_contiguous(scale_a, 4), require_contiguous(scale_b, 4);
}

void check_block_scales(GemmProblem& p, const Tensor& scale_a, const Tensor& scale_b) {
  const int across = ceil_div(p.k, kFp8Block);
  require_shape(scale_a, {p.rows, across}, "[M, ceil(K / 128)]");
  require_shape(scale_b, {p.groups, across, ceil_div(p.n, kFp8Block)},
                "[G, ceil(K / 128), ceil(N / 128)]");
  p.x.set_block_scales(scale_a.data, 0, scale_a.stride(0), scale_a.stride(1));
  p.w.set_block_scales(scale_b.data, scale_b.stride(0), scale_b.stride(2), scale_b.stride(1));
}

// Checks all but the dtypes of the input and the result.
SkinnyGemm check_group_gemm(const Tensor& input, const WeightArguments& weight,
                            const OptionalTensor& counts, const Tensor& out) {
  require(input.dim() == 2 || input.dim() == 3, input.name,
          "shape must be [M, K] or [E, rows, K]; got ", input.sizes);
  require_rows(input, "[..., K]");
  const Operand w = weight.check(input.dtype);
  require(input.size(-1) == w.k, input.name, "K must equal the weight's K = ", w.k, "; got ",
          input.size(-1));
  const bool padded = input.dim() == 3;
  require(!padded || input.size(0) == w.groups, input.name, "must have the weight's E = ", w.groups,
          " experts; got shape ", input.sizes);
  require(padded || counts, "expert_counts", "must be a tensor for input [M, K]; got None");
  if (counts) {
    require_dtype(*counts, {DType::kInt32, DType::kInt64, DType::kInt16, DType::kInt8,
                            DType::kUInt8, DType::kUInt16, DType::kUInt32, DType::kUInt64});
    require_shape(*counts, {w.groups}, "[E]");
  }
  require_shape_like(out, input, w.rows, "[..., N]");

  SkinnyGemm gemm{};
  gemm.weights = w;
  gemm.dtype = input.dtype, gemm.x = input.as<uint8_t>();
  gemm.out = Array(out), gemm.out_stride = w.rows;
  gemm.source = padded ? RowSource::kPaddedCounts : RowSource::kCounts;
  gemm.rows = input.size(-2), gemm.counts = Array(counts);
  require_contiguous(input), require_contiguous(counts, 1), require_contiguous(out, 1);
  return gemm;
}

}  // namespace

GemmProblem validate_grouped_mm(const Tensor& a, const Tensor& b, const OptionalTensor& offs,
                                const OptionalTensor& bias, const Tensor& out, bool accumulate) {
  require_float(a);
  require_dtype(b, {a.dtype});
  if (bias) require_dtype(*bias, {a.dtype, DType::kFloat32});
  require_dtype(out, {a.dtype, DType::kFloat32});
  GemmProblem p = check_shapes(a, b, offs, bias, out);
  p.epilogue.accumulates = p.leaves_rest = accumulate;

  for (const Tensor* operand : {&a, &b}) {
    require_layout(operand->is_contiguous_along(-1) || operand->is_contiguous_along(-2), *operand,
                   "one of the last two axes must be contiguous");
  }

  return p;
}

GemmProblem validate_scaled_grouped_mm(const Tensor& a, const Tensor& b, const Tensor& scale_a,
                                       const Tensor& scale_b, const OptionalTensor& offs,
                                       const OptionalTensor& bias, bool use_fast_accum,
                                       const Tensor& out) {
  for (const Tensor* operand : {&a, &b}) require_dtype(*operand, {DType::kE4M3});
  for (const Tensor* scale : {&scale_a, &scale_b}) require_dtype(*scale, {DType::kFloat32});
  if (bias) require_float(*bias);
  require_float(out);
  GemmProblem p = check_shapes(a, b, offs, bias, out);
  const bool blocks = a.dim() == 2 && b.dim() == 3 && scale_a.dim() == 2;
  blocks ? check_block_scales(p, scale_a, scale_b) : check_row_scales(p, a, b, scale_a, scale_b);
  p.promotes = blocks || !use_fast_accum;

  require_layout(a.is_contiguous_along(-1), a, "K must be contiguous");
  require_layout(b.is_contiguous_along(-2), b, "K must be contiguous");

  return p;
}

SkinnyGemm validate_group_gemm(const Tensor& input, const WeightArguments& weight,
                               const OptionalTensor& counts, const Tensor& out) {
  require_dtype(input, {DType::kBFloat16, DType::kFloat16});
  require_dtype(out, {input.dtype});
  return check_group_gemm(input, weight, counts, out);
}

SkinnyGemm validate_matmul(const Tensor& a, const Tensor& b, bool transposed, const Tensor& out) {
  const int64_t m = require_rows(a, "[..., K]"), k = a.size(-1);
  require(b.dim() == 2, b.name, "must be a matrix; got shape ", b.sizes);
  const int64_t n = b.size(!transposed), across = b.stride(!transposed);
  require_shape_like(out, a, n, "[..., N]");
  require_contiguous(a), require_contiguous(out, 1);
  // Three sizes, and then their strides.
  const auto view = [](Tensor tensor, const int64_t (&layout)[6]) {
    return tensor.sizes = Shape(layout, 3), tensor.strides = Shape(layout + 3, 3), tensor;
  };
  return validate_group_gemm(
      view(a, {1, m, k, m * k, k, 1}),
      {view(b, {1, n, b.size(transposed), n * across, across, b.stride(transposed)})}, {},
      view(out, {1, m, n, m * n, n, 1}));
}

GemmProblem validate_fp8_group_gemm(const Tensor& input, const Tensor& input_scale,
                                    const WeightArguments& weight, const OptionalTensor& counts,
                                    const Tensor& out) {
  require_dtype(input, {DType::kE4M3});
  require_dtype(input_scale, {DType::kFloat32});
  require_dtype(weight.data, {DType::kE4M3});
  require_dtype(out, {DType::kBFloat16, DType::kFloat16});
  GemmProblem p = gemm_of(check_group_gemm(input, weight, counts, out));
  if (weight.scale) {
    const int across = ceil_div(p.k, kFp8Block);
    require(p.w.scale_rows == p.n || p.w.scale_rows % kFp8Block == 0, weight.scale->name,
            "with two parts, half of N must be a multiple of 128; got N = ", p.n);
    require_shape_like(input_scale, input, across, "[..., ceil(K / 128)]");
    p.x.set_block_scales(input_scale.data, 0, across, 1);
  } else {
    require_shape(input_scale, Shape(input.sizes.data(), input.dim() - 1), "that of input, less K");
    p.x.row_scale = input_scale.as<float>();
  }
  require_contiguous(input_scale, 4);
  return p;
}

}  // namespace gmg
