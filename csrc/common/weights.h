// Expert weights [experts, n, k], in the layouts that checkpoints use.
#pragma once

#include <cstdint>

#include "common/math.h"

namespace gmg {

enum class WeightFormat : int {
  kDense,       // 16-bit, k contiguous
  kTransposed,  // 16-bit, n contiguous
  kFp8,         // E4M3; may have an FP32 scale for each 128 x 128 block
  kNvfp4,       // E2M1, with an E4M3 scale for each 16 values
  kMxfp4,       // E2M1, with an E8M0 scale for each 32 values
};

inline constexpr int kFp8Block = 128;

constexpr int bits_of(WeightFormat format) {
  return format == WeightFormat::kFp8 ? 8 : format >= WeightFormat::kNvfp4 ? 4 : 16;
}

// How many values of a row share a scale byte; 0 where there are no such scales.
constexpr int values_per_scale(WeightFormat format) {
  return format == WeightFormat::kNvfp4 ? 16 : format == WeightFormat::kMxfp4 ? 32 : 0;
}

struct Weights {
  WeightFormat format;
  int experts, n, k;
  const uint8_t* data;
  int64_t expert_stride, line_stride;  // bytes; a line runs along the contiguous axis

  const uint8_t* scale;  // contiguous block scales, or null
  int scale_rows;        // FP8's blocks start afresh after this many rows: n, or n / 2

  const float* row_scale;  // [experts, row_scales], or null; each serves a run of adjacent rows
  int row_scales;

  bool is_quantized() const { return bits_of(format) < 16; }

  // The values of a row of x that share a scale, where it is quantised for these FP8 weights.
  int activation_block() const { return scale ? kFp8Block : k; }

  // The address of the FP8 block scale of one value.
  GMG_HOST_DEVICE const float* block_scale(int expert, uint32_t row, uint32_t column) const {
    constexpr uint32_t kBlock = kFp8Block;
    const uint32_t down = ceil_div(uint32_t(scale_rows), kBlock),
                   across = ceil_div(uint32_t(k), kBlock);
    const bool second = row >= uint32_t(scale_rows);
    const int64_t part = (scale_rows < n ? 2 * expert : expert) + second;
    return reinterpret_cast<const float*>(scale) +
           (part * down + (row - second * scale_rows) / kBlock) * across + column / kBlock;
  }
};

}  // namespace gmg
