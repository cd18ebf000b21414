// Turns a tile's sums into results: scales, bias, activation and the one rounding.
#pragma once

#include "device/array.cuh"
#include "device/launch.cuh"
#include "portable/expert_work.cuh"

namespace gmg {

// The clamps are comparisons, so that NaN passes through them.
__device__ __forceinline__ float activate(const Activation& activation, float gate, float up) {
  if (activation.kind == Activation::Kind::kRelu2) return gate < 0.f ? 0.f : gate * gate;
  float argument;
  if (activation.kind == Activation::Kind::kSwiGlu) {
    const float limit = activation.limit;
    gate = gate > limit ? limit : gate;
    up = (up > limit ? limit : up < -limit ? -limit : up) + activation.up_offset;
    argument = activation.alpha * gate;
  } else {  // (1 + tanh(y)) / 2 = sigmoid(2y)
    argument = 1.5957691216f * gate * (1.f + 0.044715f * gate * gate);
  }
  return __fdividef(gate, 1.f + __expf(-argument)) * up;
}

// The warps' sums meet in shared memory as [slice across][token][row], and are added in a fixed
// order.
__device__ __forceinline__ int sums_pitch(const ExpertTile& tile) {
  return tile.rows + 4;  // the padding avoids bank conflicts
}

template <int Most>
__device__ __forceinline__ void deposit(const float (&sum)[2][Most][4], float* memory,
                                        const ExpertTile& tile, int count, int down, int across) {
  const int g = threadIdx.x % 32 / 4, c = threadIdx.x % 4, pitch = sums_pitch(tile);
  float* own = memory + (across * count + 2 * c) * pitch + 32 * down + g;
#pragma unroll
  for (int n = 0; n < Most; ++n) {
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

class ExpertEpilogue {
 public:
  // Scales that serve a whole part of the weights are fetched now, far ahead of their use.
  __device__ __forceinline__ ExpertEpilogue(const ExpertGemm& p, const ExpertTile& tile, int expert,
                                            int count, float gain)
      : p(p), tile(tile), expert(expert), count(count), gain(gain) {
    const Weights& w = p.weights;
    if (w.row_scale && w.row_scales <= 2) {
      part_scale[0] = w.row_scale[expert * w.row_scales];
      part_scale[1] = w.row_scale[expert * w.row_scales + w.row_scales - 1];
    }
  }

  // Brings biases and channel scales for the weight rows [first, end) of each part into L2.
  __device__ __forceinline__ void prefetch(int first, int end, int thread) const {
    const bool channels = p.weights.row_scales > 2;
    if (!p.bias.data && !channels) return;
    const int bias_bytes = p.bias.dtype == DType::kFloat32 ? 4 : 2;
    const int row = first + thread / 2 * 8, part = thread % 2 * tile.part_rows;
    if (row >= end || part >= p.weights.n) return;
    const int64_t index = int64_t{expert} * p.weights.n + part + row;
    if (p.bias.data) prefetch_l2(static_cast<const uint8_t*>(p.bias.data) + index * bias_bytes);
    if (channels) prefetch_l2(p.weights.row_scale + index);
  }

  struct Affine {
    float scale, bias;
  };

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
        return fmaf(sum * gain * f.scale, rows.factor[token], f.bias);
      };
      float value = total(column.row, column.gate);
      if (p.activation.kind != Activation::Kind::kNone) {
        value = activate(p.activation, value,
                         p.activation.gated() ? total(column.up_row, column.up) : 0.f);
      }
      write_float(p.out, int64_t{rows.out_row[token]} * p.out_stride + column.out, value);
    }
  }

 private:
  __device__ int log_columns() const { return tile.log_rows - p.activation.gated(); }
  __device__ int pitch() const { return sums_pitch(tile); }

  __device__ __forceinline__ Affine affine(int weight_row) const {
    const Weights& w = p.weights;
    const int64_t index = int64_t{expert} * w.n + weight_row;
    const float part = 2 * weight_row < w.n ? part_scale[0] : part_scale[1];
    return {w.row_scales > 2 ? w.row_scale[index] : part, read_float_or(p.bias, index, 0.f)};
  }

  const ExpertGemm& p;
  const ExpertTile& tile;
  const int expert, count;
  const float gain;
  float part_scale[2] = {1.f, 1.f};
};

}  // namespace gmg
