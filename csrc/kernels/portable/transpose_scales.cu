// Writes the blocks of kernels/transposed_scales.h. A thread takes two rows of one block.

#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/formats/expand.cuh"
#include "kernels/shared/formats/transposed.cuh"
#include "kernels/transposed_scales.h"

namespace gmg {
namespace {

constexpr int kThreads = 256, kPairs = ScaleBlocks::kRows / 2;

template <class T>
__global__ void __launch_bounds__(kThreads)
    transpose_scales(const __grid_constant__ ScaleTranspose p) {
  const Operand& w = p.weights;
  const ScaleBlocks& blocks = p.blocks;
  const uint32_t expert = p.first + blockIdx.y, own = threadIdx.x % kPairs,
                 block = blockIdx.x * (kThreads / kPairs) + threadIdx.x / kPairs;
  const int first_column = block % blocks.across * ScaleBlocks::kColumns,
            first_row = block / blocks.across * ScaleBlocks::kRows,
            row = first_row + own / 16 * 32 + own % 4 * 8 + own / 4 % 4 * 2;
  launch_dependents();
  grid_dependency_wait();
  if (first_row >= w.rows || p.counts[expert] == 0) return;
  const WeightLine<T> rows[] = {{w, int(expert), min(row, w.rows - 1)},
                                {w, int(expert), min(row + 1, w.rows - 1)}};
  uint8_t* to = static_cast<uint8_t*>(p.out.data) +
                blocks.offset(blockIdx.y, first_column, first_row) + 4 * own;
  // Rows past the last multiply zeros, and so must be finite.
  const auto group_of = [&](int i, float2 group) {
    return transposed_group<T>(w.spec.element, row + i < w.rows ? group : float2{});
  };
  if (w.spec.element == DType::kE2M1x2) {
#pragma unroll 1
    for (int line = 0; line < blocks.lines(); line += kVector) {
      float scales[2][kVector];
#pragma unroll
      for (int i = 0; i < 2; ++i)
        rows[i].read_byte_scales(first_column + (line << blocks.log_group), scales[i]);
#pragma unroll
      for (int j = 0; j < kVector; ++j, to += 4 * kPairs)
        store(to, PairOf<T>{group_of(0, {scales[0][j]}).x, group_of(1, {scales[1][j]}).x});
    }
    return;
  }
#pragma unroll 2
  for (int line = 0; line < blocks.lines(); ++line, to += blocks.line_bytes) {
    const int column = min(first_column + (line << blocks.log_group), w.k - 1);
    const auto top = group_of(0, rows[0].group_at(column)),
               bottom = group_of(1, rows[1].group_at(column));
    store(to, PairOf<T>{top.x, bottom.x});
    if (blocks.line_bytes > 4 * kPairs) store(to + 4 * kPairs, PairOf<T>{top.y, bottom.y});
  }
}

}  // namespace

void add_scale_transpose(const ScaleTranspose& p, Plan& plan) {
  const int64_t threads = int64_t{p.blocks.down} * p.blocks.across * kPairs;
  const Grid grid{
      .blocks = Blocks(ceil_div(threads, kThreads), p.experts), .threads = kThreads, .pdl = true};
  with_16_bit_type(p.out.dtype,
                   [&]<class T>() { plan.add("transpose_scales", transpose_scales<T>, grid, p); });
}

}  // namespace gmg
