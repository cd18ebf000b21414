#include "ops/gemm/group_gemm.h"

#include "common/registry.h"
#include "ops/gemm/planner.h"
#include "ops/gemm/skinny.h"

namespace gmg {
namespace {

// Checks all but the dtypes of the input and the result, and the layouts.
SkinnyGemm check_group_gemm(const Tensor& input, const WeightArguments& weight,
                            const std::optional<Tensor>& counts, const Tensor& out) {
  require(input.dim() == 2 || input.dim() == 3, input.name,
          "shape must be [M, K] or [E, rows, K]; got ", input.sizes);
  require_rows(input, "[..., K]");
  const Weights w = weight.check(input.dtype);
  require(input.size(-1) == w.k, input.name, "K must equal the weight's K = ", w.k, "; got ",
          input.size(-1));
  const bool padded = input.dim() == 3;
  require(!padded || input.size(0) == w.experts, input.name,
          "must have the weight's E = ", w.experts, " experts; got shape ", input.sizes);
  require(padded || counts, "expert_counts", "must be a tensor for input [M, K]; got None");
  if (counts) {
    require_dtype(*counts, {DType::kInt32, DType::kInt64, DType::kInt16, DType::kInt8,
                            DType::kUInt8, DType::kUInt16, DType::kUInt32, DType::kUInt64});
    require_shape(*counts, {w.experts}, "[E]");
  }
  require_shape_like(out, input, w.n, "[..., N]");
  require_no_overlap(out, input, counts);
  weight.check_no_overlap(out);

  SkinnyGemm gemm{};
  gemm.weights = w;
  gemm.dtype = input.dtype, gemm.x = input.as<uint8_t>();
  gemm.out = Array(out), gemm.out_stride = w.n;
  gemm.source = padded ? RowSource::kPaddedCounts : RowSource::kCounts;
  gemm.rows = input.size(-2), gemm.counts = Array(counts);
  return gemm;
}

void check_layouts(const Tensor& input, const WeightArguments& weight,
                   const std::optional<Tensor>& counts, const Tensor& out) {
  require_contiguous(input);
  weight.check_layout();
  require_contiguous(counts, 1);
  require_contiguous(out, 1);
}

GemmProblem as_grouped(const SkinnyGemm& gemm) {
  const Weights& w = gemm.weights;
  const bool padded = gemm.source == RowSource::kPaddedCounts;
  const int64_t size = size_of(gemm.dtype), row = w.k * size;
  GemmProblem p{};
  p.groups = w.experts, p.rows = gemm.rows, p.dtype = gemm.dtype;
  p.split = !padded            ? Split::kRows
            : gemm.counts.data ? Split::kPadded
                               : Split::kNone,
  p.sizes = gemm.counts;
  p.x = {gemm.x, padded ? gemm.rows * row : 0, row, size, true};
  set_weights(p, w);
  p.out = gemm.out, p.out_row_stride = w.n, p.out_n_stride = 1;
  return p;
}

// The families sum in different orders, so the choice must not depend on how 16-bit weights lie.
bool prefers_grouped(const SkinnyGemm& gemm, const GpuSpec& gpu) {
  if (is_forced<GemmKernel>() || is_forced<SkinnyKernel>()) return is_forced<GemmKernel>();
  SkinnyGemm plain = gemm;
  if (Weights& w = plain.weights; bits_of(w.format) == 16) {
    w.format = WeightFormat::kDense, w.data = nullptr, w.line_stride = 2 * int64_t{w.k},
    w.expert_stride = w.n * w.line_stride;
  }
  const double few_rows =
      few_row_microseconds(select_skinny_kernel(plain, load_of(plain), gpu), plain, gpu);
  return estimated_microseconds(as_grouped(plain), gpu) < few_rows;
}

bool has_work(const SkinnyGemm& gemm) { return load_of(gemm).rows > 0 && gemm.weights.n > 0; }

}  // namespace

SkinnyGemm validate_group_gemm(const Tensor& input, const WeightArguments& weight,
                               const std::optional<Tensor>& counts, const Tensor& out) {
  require_dtype(input, {DType::kBFloat16, DType::kFloat16});
  require_dtype(out, {input.dtype});
  const SkinnyGemm gemm = check_group_gemm(input, weight, counts, out);
  check_layouts(input, weight, counts, out);
  return gemm;
}

void run_group_gemm(const SkinnyGemm& gemm, const Stream& stream) {
  if (!has_work(gemm)) return;
  prefers_grouped(gemm, stream.gpu) ? run_grouped_gemm(as_grouped(gemm), stream)
                                    : run_few_rows(gemm, stream);
}

Plan explain_group_gemm(const SkinnyGemm& gemm, const GpuSpec& gpu) {
  Plan plan = explain_grouped_gemm(as_grouped(gemm), gpu);
  if (!has_work(gemm)) return plan;
  const SkinnyKernel& kernel = select_skinny_kernel(gemm, load_of(gemm), gpu);
  plan.candidates.insert(
      prefers_grouped(gemm, gpu) ? plan.candidates.end() : plan.candidates.begin(),
      {kernel.name, few_row_microseconds(kernel, gemm, gpu),
       concat("tiles of ", kernel.weight_rows, " columns by up to ", kernel.tokens,
              " rows, on mma.sync; reads the weights once for each")});
  std::ranges::stable_sort(plan.candidates.begin() + 1, plan.candidates.end(), {},
                           &Candidate::microseconds);
  return plan;
}

GemmProblem validate_fp8_group_gemm(const Tensor& input, const Tensor& input_scale,
                                    const WeightArguments& weight,
                                    const std::optional<Tensor>& counts, const Tensor& out) {
  require_dtype(input, {DType::kE4M3});
  require_dtype(input_scale, {DType::kFloat32});
  require_dtype(weight.data, {DType::kE4M3});
  require_dtype(out, {DType::kBFloat16, DType::kFloat16});
  const SkinnyGemm gemm = check_group_gemm(input, weight, counts, out);
  const Weights& w = gemm.weights;
  GemmProblem p = as_grouped(gemm);
  if (w.scale) {
    const int across = ceil_div(w.k, kFp8Block);
    require(w.scale_rows == w.n || w.scale_rows % kFp8Block == 0, weight.scale->name,
            "with two parts, half of N must be a multiple of 128; got N = ", w.n);
    require_shape_like(input_scale, input, across, "[..., ceil(K / 128)]");
    p.x_blocks = {input_scale.as<float>(), 0, across, 1};
  } else {
    require_shape(input_scale, Shape(input.sizes.data(), input.dim() - 1), "that of input, less K");
    p.x_scale.data = input_scale.as<float>();
  }
  require_no_overlap(out, input_scale);
  check_layouts(input, weight, counts, out);
  require_contiguous(input_scale, 4);
  return p;
}

}  // namespace gmg
