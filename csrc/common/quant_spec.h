// The weights' formats, a row of one table each. Planners read a row's fields, and never ask which
// row it is.
#pragma once

#include <string_view>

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
  // The values of a row that share a scale byte; 0 where there are no such scale groups.
  constexpr int group_k() const { return block_rows == 1 ? block_k : 0; }
  // No 16-bit type holds the range of such scales beside a dequantisation factor, nor FP16 alone.
  constexpr bool has_wide_scales() const { return scale == DType::kE8M0; }
  // Whether the tensor cores take these values as they are, with activations of the same type.
  constexpr bool takes_quantized_x() const { return element == DType::kE4M3; }

  constexpr bool operator==(const QuantSpec& other) const {
    return element == other.element && scale == other.scale && block_k == other.block_k;
  }
};

inline constexpr QuantSpec kQuantSpecs[] = {
    {"dense", DType::kBFloat16, DType::kFloat32, 16, 0, 0},
    {"FP8", DType::kE4M3, DType::kFloat32, 8, kFp8Block, kFp8Block},
    {"NVFP4", DType::kE2M1x2, DType::kE4M3, 4, 1, 16},
    {"MXFP4", DType::kE2M1x2, DType::kE8M0, 4, 1, 32},
};

consteval int spec_number(std::string_view name, int from = 0) {
  return kQuantSpecs[from].name == name ? from : spec_number(name, from + 1);
}

// Of a plain tensor of 16-bit or E4M3 values.
constexpr const QuantSpec& spec_of(DType dtype) {
  return kQuantSpecs[dtype == DType::kE4M3 ? spec_number("FP8") : spec_number("dense")];
}

}  // namespace gmg
