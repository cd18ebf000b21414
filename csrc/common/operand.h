// One side of a GEMM, activations and weights alike: `groups` matrices [rows, k], with their
// scales.
#pragma once

#include <tuple>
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
  ScaleGroups scale_groups;
  int64_t scale_group_stride, scale_row_stride, scale_k_stride;  // elements

  // The last group may lie in tensors of its own, with the same strides. That is how a shared
  // expert joins the routed ones.
  struct Appended {
    const uint8_t *data, *scale;
    const float* row_scale;
    int group = INT32_MAX;
  } appended;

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

  // The scales are left as they are.
  Operand transposed() const {
    Operand turned = *this;
    std::swap(turned.rows, turned.k), std::swap(turned.row_stride, turned.k_stride);
    return turned.k_major = !k_major, turned;
  }

  // Each two rows of values as one, with what lies between them.
  Operand in_pairs() const {
    Operand pairs = *this;
    pairs.k += row_stride * 8 / spec.bits, pairs.rows /= 2, pairs.row_stride *= 2;
    return pairs;
  }

  // Whether `other`, a single matrix, can be appended.
  bool matches(const Operand& other) const {
    const auto form = [](const Operand& of) {
      return std::tuple(of.rows, of.k, of.row_stride, of.k_stride, !of.scale, of.scale_rows,
                        of.row_scales, of.scale_row_stride, of.scale_groups);
    };
    // The kernels are chosen by the alignment of this operand's own addresses.
    const auto as_aligned = [](const uint8_t* own, const uint8_t* its) {
      const auto rest = reinterpret_cast<uintptr_t>(its) % 16;
      return rest == 0 || rest == reinterpret_cast<uintptr_t>(own) % 16;
    };
    return group_stride > 0 && spec == other.spec && form(*this) == form(other) &&
           as_aligned(data, other.data) && (spec.group_k() == 0 || as_aligned(scale, other.scale));
  }
  void append(const Operand& other) {
    appended = {other.data, other.scale, other.row_scale, groups++};
  }
  bool appends() const { return appended.group < groups; }
  // The groups in the first tensors, and the appended one.
  Operand stack() const {
    Operand first = *this;
    return first.groups -= appends(), first.appended = {}, first;
  }
  Operand last() const {
    Operand one = stack();
    one.data = appended.data, one.scale = appended.scale, one.row_scale = appended.row_scale;
    return one.groups = 1, one;
  }

  // FP32 scales for blocks that are 128 wide.
  void set_block_scales(const void* scales, int64_t group, int64_t row, int64_t along_k) {
    scale = static_cast<const uint8_t*>(scales);
    scale_group_stride = group, scale_row_stride = row, scale_k_stride = along_k;
  }

  // A line runs along the contiguous axis.
  GMG_HOST_DEVICE int64_t line_stride() const { return k_major ? row_stride : k_stride; }
  GMG_HOST_DEVICE int64_t row_bytes() const { return int64_t{k} * spec.bits / 8; }
  bool has_aligned_lines(int bytes = 16) const {
    return (reinterpret_cast<uintptr_t>(data) | group_stride | line_stride()) % bytes == 0;
  }
  // A line of stride 0 must be the only one.
  bool suits_tma() const {
    return has_aligned_lines() && (line_stride() > 0 || (k_major ? rows : k) <= 1);
  }
  // Whether a stage of 4-bit values shares lines of L2 with the next.
  bool straddles_lines() const { return spec.bits == 4 && !has_aligned_lines(128); }
  // Whether there are scale bytes, in rows that TMA can load.
  bool has_aligned_scales() const {
    return spec.group_k() > 0 &&
           (reinterpret_cast<uintptr_t>(scale) | scale_groups.row_bytes) % 16 == 0;
  }
  bool has_block_scales() const { return spec.has_block_scales() && scale; }

  GMG_HOST_DEVICE const float* block_scales() const {
    return reinterpret_cast<const float*>(scale);
  }
  GMG_HOST_DEVICE uint32_t block_row(uint32_t row) const {
    return (row + (row >= uint32_t(scale_rows) ? -scale_rows & (kFp8Block - 1) : 0)) / kFp8Block;
  }
  // A group's place in the tensors that hold it, and where those start.
  GMG_HOST_DEVICE bool is_appended(int group) const { return group == appended.group; }
  GMG_HOST_DEVICE int index_of(int group) const { return is_appended(group) ? 0 : group; }
  GMG_HOST_DEVICE const uint8_t* data_for(int group) const {
    return is_appended(group) ? appended.data : data;
  }
  GMG_HOST_DEVICE const uint8_t* scale_for(int group) const {
    return is_appended(group) ? appended.scale : scale;
  }

  // The addresses of a group's values and scales.
  GMG_HOST_DEVICE const uint8_t* values_of(int group) const {
    return data_for(group) + index_of(group) * group_stride;
  }
  GMG_HOST_DEVICE const uint8_t* scale_bytes_of(int group) const {
    return scale_for(group) + int64_t{index_of(group)} * rows * scale_groups.row_bytes;
  }
  GMG_HOST_DEVICE const float* block_scales_of(int group) const {
    return reinterpret_cast<const float*>(scale_for(group)) + index_of(group) * scale_group_stride;
  }
  GMG_HOST_DEVICE const float* block_scale(int group, uint32_t row, uint32_t column) const {
    return block_scales_of(group) + block_row(row) * scale_row_stride +
           column / kFp8Block * scale_k_stride;
  }
  GMG_HOST_DEVICE const float* row_scales_of(int group) const {
    return is_appended(group) ? appended.row_scale : row_scale + int64_t{group} * row_scales;
  }
  GMG_HOST_DEVICE const float* scale_of_row(int group, uint32_t row) const {
    return row_scales_of(group) + rows_per_scale.divide(row);
  }
};

}  // namespace gmg
