// The weights' formats, a row of one table each. Planners read a row's fields, and never ask which
// row it is.
#pragma once

#include <string_view>

#include "common/math.h"
#include "common/tensor.h"

namespace gmg {

inline constexpr int kFp8Block = 128;

struct QuantSpec {
  const char* name;
  DType element, scale;           // BF16 stands for the activations' 16-bit type
  int bits, block_rows, block_k;  // of a value; the block that shares a scale

  constexpr bool is_quantized() const { return bits < 16; }
  // Block scales are optional, and apply to FP32 sums.
  constexpr bool has_block_scales() const { return block_rows > 1; }
  // The values of a row that share a scale, or the fewest that may; 0 without such scale groups.
  constexpr int group_k() const { return block_rows == 1 ? block_k : 0; }
  // Each weight has its own group size and type of scale, and perhaps zero points: see ScaleGroups.
  constexpr bool has_float_scales() const { return element == DType::kInt32; }
  // No 16-bit type holds the range of such scales beside a dequantisation factor, nor FP16 alone.
  constexpr bool has_wide_scales() const { return scale == DType::kE8M0; }
  // Whether the tensor cores take these values as they are, with activations of the same type.
  constexpr bool takes_quantized_x() const { return element == DType::kE4M3; }
  // Whether E4M3 times an FP32 factor holds the values, so that a kernel can convert them to that.
  constexpr bool converts_to_fp8() const { return has_float_scales() || has_wide_scales(); }
  constexpr bool allows_fp8_x() const { return takes_quantized_x() || converts_to_fp8(); }

  constexpr bool operator==(const QuantSpec& other) const {
    return element == other.element && scale == other.scale && block_k == other.block_k;
  }
};

// How the scale groups of a row lie in memory. A group has a scale and, if its bytes have room for
// one, a zero point of the same type.
struct ScaleGroups {
  int row_bytes;
  uint8_t log_values, log_bytes;  // of a group; the first is 31 where a row is one group
  bool bfloat16, float32;         // the type of float scales; otherwise FP16

  // Where the group of value k starts.
  GMG_HOST_DEVICE uint32_t byte(uint32_t k) const { return k >> log_values << log_bytes; }
  // The bytes of the aligned words that hold the groups of a stage of `values`, a power of two.
  GMG_HOST_DEVICE int span(int values) const {
    return round_up<int>((byte(values) ? byte(values) : 1 << log_bytes) + row_bytes % 4, 4);
  }
  bool operator==(const ScaleGroups&) const = default;
};

inline constexpr QuantSpec kQuantSpecs[] = {
    {"dense", DType::kBFloat16, DType::kFloat32, 16, 0, 0},
    {"FP8", DType::kE4M3, DType::kFloat32, 8, kFp8Block, kFp8Block},
    {"NVFP4", DType::kE2M1x2, DType::kE4M3, 4, 1, 16},
    {"MXFP4", DType::kE2M1x2, DType::kE8M0, 4, 1, 32},
    {"INT4", DType::kInt32, DType::kBFloat16, 4, 1, 32},
};

inline constexpr const char* kFormatsForFp8X = "FP8, MXFP4 or INT4";

consteval int spec_number(std::string_view name, int from = 0) {
  return kQuantSpecs[from].name == name ? from : spec_number(name, from + 1);
}

// Of a plain tensor of 16-bit or E4M3 values.
constexpr const QuantSpec& spec_of(DType dtype) {
  return kQuantSpecs[dtype == DType::kE4M3 ? spec_number("FP8") : spec_number("dense")];
}

}  // namespace gmg
