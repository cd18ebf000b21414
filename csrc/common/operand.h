// One side of a GEMM, activations and weights alike: `groups` matrices [rows, k], with their
// scales.
#pragma once

#include <utility>

#include "common/math.h"
#include "common/quant_spec.h"

namespace gmg {

struct Operand {
  // Strides are in bytes. An axis of one element may have the stride 0.
  const uint8_t* data;
  int64_t group_stride, row_stride, k_stride;
  int groups, rows, k;
  bool k_major;  // k is the contiguous axis, and not the rows

  // The scales of `spec`, or null. Scale bytes are contiguous, and block scales have strides.
  const uint8_t* scale;
  // [groups, row_scales], or null. Each serves `rows_per_scale` adjacent rows.
  const float* row_scale;
  int scale_rows, row_scales;  // blocks start afresh after `scale_rows`: all rows, or half
  Divisor rows_per_scale;
  int64_t scale_group_stride, scale_row_stride, scale_k_stride;  // elements

  const int* gather;  // for each line, its index in memory; null for the line's own number
  QuantSpec spec;

  // One matrix with k contiguous. `stride` is in elements.
  static Operand matrix(const void* data, DType dtype, int rows, int k, int64_t stride) {
    const int64_t size = size_of(dtype);
    return {.data = static_cast<const uint8_t*>(data),
            .row_stride = stride * size,
            .k_stride = size,
            .groups = 1,
            .rows = rows,
            .k = k,
            .k_major = true,
            .spec = spec_of(dtype)};
  }

  // A tensor with two axes, or with the groups in a third before them.
  static Operand of(const Tensor& tensor, int row_axis, int k_axis) {
    const auto stride = [&](int axis) {
      return tensor.size(axis) > 1 ? tensor.stride(axis) * size_of(tensor.dtype) : 0;
    };
    const bool stacked = tensor.dim() == 3;
    return {.data = tensor.as<uint8_t>(),
            .group_stride = stacked ? stride(0) : 0,
            .row_stride = stride(row_axis),
            .k_stride = stride(k_axis),
            .groups = stacked ? int(tensor.size(0)) : 1,
            .rows = int(tensor.size(row_axis)),
            .k = int(tensor.size(k_axis)),
            .k_major = tensor.is_contiguous_along(k_axis),
            .scale_rows = int(tensor.size(row_axis)),
            .spec = spec_of(tensor.dtype)};
  }

  // For values without scales.
  Operand transposed() const {
    Operand turned = *this;
    std::swap(turned.rows, turned.k), std::swap(turned.row_stride, turned.k_stride);
    return turned.k_major = !k_major, turned;
  }

  // FP32 scales for blocks that are 128 wide.
  void set_block_scales(const void* scales, int64_t group, int64_t row, int64_t along_k) {
    scale = static_cast<const uint8_t*>(scales);
    scale_group_stride = group, scale_row_stride = row, scale_k_stride = along_k;
  }

  // A line runs along the contiguous axis.
  GMG_HOST_DEVICE int64_t line_stride() const { return k_major ? row_stride : k_stride; }
  GMG_HOST_DEVICE int64_t row_bytes() const { return int64_t{k} * spec.bits / 8; }
  bool has_aligned_lines() const {
    return (reinterpret_cast<uintptr_t>(data) | group_stride | line_stride()) % 16 == 0;
  }
  // Whether there are scale bytes, in rows that TMA can load.
  bool has_aligned_scales() const {
    return spec.group_k() > 0 &&
           (reinterpret_cast<uintptr_t>(scale) | k / spec.group_k()) % 16 == 0;
  }
  // The values of a row of x that share a scale, where x is quantised to match these weights.
  int activation_block() const { return scale ? spec.block_k : k; }

  GMG_HOST_DEVICE const float* block_scales() const {
    return reinterpret_cast<const float*>(scale);
  }
  GMG_HOST_DEVICE uint32_t block_row(uint32_t row) const {
    return (row + (row >= uint32_t(scale_rows) ? -scale_rows & (kFp8Block - 1) : 0)) / kFp8Block;
  }
  // The addresses of a weight's scales.
  GMG_HOST_DEVICE const float* block_scale(int group, uint32_t row, uint32_t column) const {
    return block_scales() + group * scale_group_stride + block_row(row) * scale_row_stride +
           column / kFp8Block * scale_k_stride;
  }
  GMG_HOST_DEVICE const float* scale_of_row(int group, uint32_t row) const {
    return row_scale + int64_t{group} * row_scales + rows_per_scale.divide(row);
  }
};

}  // namespace gmg
