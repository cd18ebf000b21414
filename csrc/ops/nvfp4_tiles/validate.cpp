#include "kernels/nvfp4_layout.h"
#include "ops/nvfp4_tiles/tiles.h"

namespace gmg {
namespace {

// A tensor of bytes that holds `bytes` for each expert: along its first axis, or flat.
struct ExpertBuffer {
  const Tensor& tensor;
  int64_t experts, bytes;
  std::optional<int64_t> given_stride;

  bool flat() const { return tensor.dim() == 1; }
  int64_t own_stride() const { return flat() ? bytes : tensor.stride(0); }
  int64_t stride() const { return experts > 1 ? given_stride.value_or(own_stride()) : bytes; }

  // A stride other than the tensor's own walks its elements as if they were contiguous.
  void check_stride(const char* name) const {
    if (!given_stride || *given_stride == own_stride()) return;
    require(*given_stride >= bytes, name, "must be at least one expert's ", bytes, " bytes; got ",
            *given_stride);
    require(experts <= 1 || *given_stride <= (tensor.numel() - bytes) / (experts - 1), name,
            experts, " experts of ", bytes, " bytes must fit in the ", tensor.numel(), " bytes of ",
            tensor.name, "; a stride of ", *given_stride, " overruns it");
  }

  void check_layout() const {
    if (tensor.numel() == 0) return;
    const bool own = !flat() && stride() == own_stride();
    require_layout(tensor.is_contiguous(own || (!flat() && experts == 1) ? 1 : 0), tensor,
                   "each expert must be contiguous");
    require_layout(stride() >= bytes && stride() % kAlignment == 0, tensor,
                   "experts must not overlap, and must lie a multiple of 16 bytes apart");
    require_aligned(tensor);
  }
};

void check_weight_scale_size(const Tensor& scale, int64_t experts, int64_t bytes) {
  require(scale.dim() == 1 || (scale.dim() == 2 && scale.size(0) == experts), scale.name,
          "shape must be [E, bytes] with E = ", experts, ", or flat; got ", scale.sizes);
  const int64_t needed = scale.dim() == 1 ? experts * bytes : bytes;
  require(scale.size(-1) >= needed, scale.name, "swizzled scales take ", bytes,
          " bytes for each of ", experts, " experts; got shape ", scale.sizes);
}

}  // namespace

TileProblem validate_tiles(const Tensor& input, const Tensor& weight, const Tensor& input_scale,
                           const Tensor& weight_scale, const Tensor& alpha,
                           const Tensor& tile_expert, int64_t tile_rows, int64_t input_scale_stride,
                           std::optional<int64_t> weight_stride,
                           std::optional<int64_t> weight_scale_stride, const Tensor& out,
                           bool zero_skipped) {
  require_dtype(input, {DType::kUInt8, DType::kE2M1x2});
  require_dtype(weight, {DType::kUInt8, DType::kE2M1x2});
  require_dtype(input_scale, {DType::kUInt8, DType::kE4M3});
  require_dtype(weight_scale, {DType::kUInt8, DType::kE4M3});
  require_dtype(alpha, {DType::kFloat32});
  require_dtype(tile_expert, {DType::kInt32});
  require_dtype(out, {DType::kBFloat16});
  require(tile_rows == 16 || tile_rows == 64, "tile_rows", "must be 16 or 64; got ", tile_rows);
  require(input_scale_stride >= 0, "input_scale_stride", "must not be negative; got ",
          input_scale_stride);

  require_dim(input, 2, "[tiles * tile_rows, K/2]");
  require_dim(weight, 3, "[E, N, K/2]");
  const int rows = require_int(input.size(0), input.name, "the number of rows");
  const int k = require_int(2 * input.size(1), input.name, "K");
  const int experts = require_int(weight.size(0), weight.name, "E");
  const int n = require_int(weight.size(1), weight.name, "N");
  require(rows % tile_rows == 0, input.name,
          "the number of rows must be a multiple of tile_rows = ", tile_rows, "; got ", rows);
  require(k % 64 == 0, input.name, "K must be a multiple of 64; got K = ", k);
  require(2 * weight.size(2) == k, weight.name, "K must equal input's K = ", k,
          "; got K = ", 2 * weight.size(2));
  require(n % 8 == 0, weight.name, "N must be a multiple of 8; got N = ", n);
  require_shape(alpha, {experts}, "[E]");
  require_shape(tile_expert, {rows / tile_rows}, "[rows of input / tile_rows]");
  require_shape(out, {rows, n}, "[rows of input, N]");

  const int64_t input_scale_bytes = nvfp4::swizzled_bytes(rows, k);
  require(input_scale.numel() >= input_scale_bytes, input_scale.name, "swizzled scales for ", rows,
          " rows and K = ", k, " take ", input_scale_bytes, " bytes; got ", input_scale.numel());
  const ExpertBuffer codes{weight, experts, int64_t{n} * k / 2, weight_stride};
  const ExpertBuffer scales{weight_scale, experts, nvfp4::swizzled_bytes(n, k),
                            weight_scale_stride};
  check_weight_scale_size(weight_scale, experts, scales.bytes);
  codes.check_stride("weight_stride");
  scales.check_stride("weight_scale_stride");

  codes.check_layout();
  scales.check_layout();
  for (const Tensor* tensor : {&input, &input_scale, &out}) require_contiguous(*tensor);
  for (const Tensor* tensor : {&alpha, &tile_expert}) require_contiguous(*tensor, 4);

  return {.input = input.as<uint8_t>(),
          .weight = weight.as<uint8_t>(),
          .input_scale = input_scale.as<uint8_t>(),
          .weight_scale = weight_scale.as<uint8_t>(),
          .alpha = alpha.as<float>(),
          .tile_expert = tile_expert.as<int32_t>(),
          .out = out.as<uint16_t>(),
          .tiles = static_cast<int>(rows / tile_rows),
          .tile_rows = static_cast<int>(tile_rows),
          .n = n,
          .k = k,
          .experts = experts,
          .weight_stride = codes.stride(),
          .weight_scale_stride = scales.stride(),
          .zero_skipped = zero_skipped};
}

}  // namespace gmg
