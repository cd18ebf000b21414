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
  __device__ __forceinline__ void prefetch(int first, int end) const {
    const bool channels = p.weights.row_scales > 2;
    if (!p.bias.data && !channels) return;
    const int bias_bytes = p.bias.dtype == DType::kFloat32 ? 4 : 2;
    const int row = first + threadIdx.x / 2 * 8, part = threadIdx.x % 2 * tile.part_rows;
    if (row >= end || part >= p.weights.n) return;
    const int64_t index = int64_t{expert} * p.weights.n + part + row;
    if (p.bias.data) prefetch_l2(static_cast<const uint8_t*>(p.bias.data) + index * bias_bytes);
    if (channels) prefetch_l2(p.weights.row_scale + index);
  }

  // The warps' sums meet in `memory` as [slice across][token][row], and are added in that order.
  template <int Most>
  __device__ __forceinline__ void deposit(const float (&sum)[2][Most][4], float* memory, int down,
                                          int across) const {
    const int g = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
    float* own = memory + (across * count + 2 * c) * pitch() + 32 * down + g;
#pragma unroll
    for (int n = 0; n < Most; ++n) {
      if (n > 0 && 8 * n >= count) break;
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        if (8 * n + 2 * c + odd >= count) continue;
#pragma unroll
        for (int r = 0; r < 4; ++r)
          own[(8 * n + odd) * pitch() + 8 * r] = sum[r / 2][n][r % 2 * 2 + odd];
      }
    }
  }

  // A thread keeps one output column, and takes every few tokens.
  __device__ __forceinline__ void write(const float* memory, int first,
                                        const GroupRows& rows) const {
    const Activation& activation = p.activation;
    const int log_columns = tile.log_rows - activation.gated();
    const int column = threadIdx.x & ((1 << log_columns) - 1),
              first_token = threadIdx.x >> log_columns;
    const int row = column << activation.interleaved;
    if (first_token >= count || tile.rows_left(first, row) <= 0) return;
    const int up_row = row + (activation.interleaved ? 1 : tile.span);
    const Affine gate = affine(tile.weight_row(first, row));
    const Affine up = activation.gated() ? affine(tile.weight_row(first, up_row)) : Affine{};
    const int out_column = (first >> activation.interleaved) + column;
#pragma unroll 1
    for (int token = first_token; token < count; token += expert_stage::kThreads >> log_columns) {
      const auto total = [&](int of_row, const Affine& f) {
        const float* parts = memory + token * pitch() + of_row;
        float sum = parts[0];
#pragma unroll 1
        for (int i = 1; i < tile.across; ++i) sum += parts[i * count * pitch()];
        return sum * gain * f.scale * rows.factor[token] + f.bias;
      };
      float value = total(row, gate);
      if (activation.kind != Activation::Kind::kNone) {
        value = activate(activation, value, activation.gated() ? total(up_row, up) : 0.f);
      }
      write_float(p.out, int64_t{rows.out_row[token]} * p.out_stride + out_column, value);
    }
  }

 private:
  struct Affine {
    float scale, bias;
  };

  __device__ int pitch() const { return tile.rows + 4; }  // the padding avoids bank conflicts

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
