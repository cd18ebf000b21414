// Low-rank adapters (LoRA), and their products that have only `rank` columns on one side.
//
// A weight acts as w + scale * b * a. Each sorted row x is projected to u = scale * a * x, and a
// GEMM then adds b * u to its sums; see LowRank. The backward pass does the same with the
// transposed adapter.
#pragma once

#include "kernels/rows.h"

namespace gmg {

inline constexpr int kMaxRank = 256, kRankStep = 8;

struct Adapter {
  Operand a, b;  // contiguous [E, rank, K] and [E, N, rank], or those transposed
  float scale;

  GMG_HOST_DEVICE int rank() const { return a.rows; }  // 0 where there is no adapter
  Adapter transposed() const {
    return rank() > 0 ? Adapter{b.transposed(), a.transposed(), scale} : Adapter{};
  }
};

// out[row, :] = scale * a[expert of the row] * x[row, :]
struct Projection {
  DType dtype;
  RowView x;
  Operand a;
  float scale;
  const int* ends;
  int rows;  // the most
  void* out;
  int64_t out_stride;
};
void add_projection(const Projection& problem, Plan& plan);

// out[expert, j, i] = the sum over the expert's rows of weight[row] * projected[row, j] * x[row, i]
struct AdapterGradient {
  DType dtype;
  RowView projected, x;
  const float* weight;  // null for ones
  const int* ends;
  int experts, rank, width;
  Array out;
  bool transposed;  // out is [expert, i, j]
  bool beside;      // it follows another of these kernels, and need not wait for that
};
void add_adapter_gradient(const AdapterGradient& problem, Plan& plan);

}  // namespace gmg
