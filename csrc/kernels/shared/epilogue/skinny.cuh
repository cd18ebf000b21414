// Turns a tile's sums into results: scales, bias, activation and the one rounding.
#pragma once

#include "kernels/shared/device/array.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/epilogue/activation.cuh"
#include "kernels/shared/epilogue/arithmetic.cuh"
#include "kernels/shared/skinny_work.cuh"

namespace gmg {

// Leaves a warp's sums in shared memory, where they are added in a fixed order.
template <int Max>
__device__ __forceinline__ void deposit(const float (&sum)[2][Max][4], float* memory,
                                        const SkinnyTile& tile, int count, int down, int across) {
  const int g = threadIdx.x % 32 / 4, c = threadIdx.x % 4,
            pitch = skinny_stage::sums_pitch(tile.rows);
  float* own = memory + (across * count + 2 * c) * pitch + 32 * down + g;
#pragma unroll
  for (int n = 0; n < Max; ++n) {
    if (n > 0 && 8 * n >= count) break;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      if (8 * n + 2 * c + odd >= count) continue;
#pragma unroll
      for (int r = 0; r < 4; ++r)
        own[(8 * n + odd) * pitch + 8 * r] = sum[r / 2][n][r % 2 * 2 + odd];
    }
  }
}

class SkinnyEpilogue {
 public:
  // Scales that serve a whole part of the weights, to be fetched far ahead of their use.
  struct PartScales {
    float first = 1.f, second = 1.f;

    __device__ __forceinline__ PartScales(const Operand& w, int expert) {
      if (!w.row_scale || w.row_scales > 2) return;
      const float* own = w.row_scales_of(expert);
      first = own[0], second = own[w.row_scales - 1];
    }
  };

  __device__ __forceinline__ SkinnyEpilogue(const SkinnyGemm& p, const SkinnyTile& tile, int expert,
                                            int count, float dequant_factor,
                                            const PartScales& parts)
      : p(p),
        tile(tile),
        expert(expert),
        count(count),
        dequant_factor(dequant_factor),
        parts(parts) {}

  // Brings biases and channel scales for the weight rows [first, end) of each part into L2.
  __device__ __forceinline__ void prefetch(int first, int end, int thread) const {
    const bool channels = p.weights.row_scales > 2;
    if (!p.bias.data && !channels) return;
    const int bias_bytes = p.bias.dtype == DType::kFloat32 ? 4 : 2;
    const int row = first + thread / 2 * 8, part = thread % 2 * tile.part_rows;
    if (row >= end || part >= p.weights.rows) return;
    const int64_t index = int64_t{expert} * p.weights.rows + part + row;
    if (p.bias.data) prefetch_l2(static_cast<const uint8_t*>(p.bias.data) + index * bias_bytes);
    if (channels) prefetch_l2(p.weights.row_scales_of(expert) + part + row);
  }

  // A thread keeps one output column of a tile, and takes every few tokens.
  struct Column {
    int first_token;  // past the last, if the column does not exist
    int row, up_row, out;
    Affine gate, up;
  };

  __device__ __forceinline__ Column column(int first, int thread) const {
    const Activation& activation = p.activation;
    const int index = thread & ((1 << log_columns()) - 1), row = index << activation.interleaved;
    Column column{tile.rows_left(first, row) > 0 ? thread >> log_columns() : count, row,
                  row + (activation.interleaved ? 1 : tile.span),
                  (first >> activation.interleaved) + index};
    if (column.first_token < count) {
      column.gate = affine(tile.weight_row(first, row));
      if (activation.gated()) column.up = affine(tile.weight_row(first, column.up_row));
    }
    return column;
  }

  template <int Threads>
  __device__ __forceinline__ void write(const float* memory, const Column& column,
                                        const GroupRows& rows) const {
    const int step = count * pitch();
#pragma unroll 1
    for (int token = column.first_token; token < count; token += Threads >> log_columns()) {
      const auto total = [&](int row, const Affine& f) {
        const float* parts = memory + token * pitch() + row;
        float sum = parts[0] + parts[step];
        if (tile.across > 2) sum += parts[2 * step] + parts[3 * step];
        if (tile.across > 4)
          sum += (parts[4 * step] + parts[5 * step]) + (parts[6 * step] + parts[7 * step]);
        return f(sum * dequant_factor, rows.factor[token]);
      };
      float value = total(column.row, column.gate);
      if (!p.activation.is_none()) {
        value = activate(p.activation, value,
                         p.activation.gated() ? total(column.up_row, column.up) : 0.f);
      }
      write_float(p.out, int64_t{rows.out_row[token]} * p.out_stride + column.out, value);
    }
  }

 private:
  __device__ int log_columns() const { return tile.log_rows - p.activation.gated(); }
  __device__ int pitch() const { return skinny_stage::sums_pitch(tile.rows); }

  __device__ __forceinline__ Affine affine(int weight_row) const {
    const Operand& w = p.weights;
    const int64_t index = int64_t{expert} * w.rows + weight_row;
    const float part = 2 * weight_row < w.rows ? parts.first : parts.second;
    return {w.row_scales > 2 ? w.row_scales_of(expert)[weight_row] : part,
            read_float_or(p.bias, index, 0.f)};
  }

  const SkinnyGemm& p;
  const SkinnyTile& tile;
  const int expert, count;
  const float dequant_factor;
  const PartScales parts;
};

}  // namespace gmg
