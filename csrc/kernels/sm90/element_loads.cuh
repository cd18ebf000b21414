// Fills stages value by value, for operands that TMA cannot load.
#pragma once

#include "common/operand.h"
#include "kernels/shared/device/async_copy.cuh"
#include "kernels/shared/device/bits.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace gmg::sm90 {

// The indices from `begin` up to `end`.
struct Interval {
  int begin, end;
};

// By a warpgroup: writes a group's `rows` into the stage at `to`, which starts at `k`, and zeros
// for the rest of its `lines`. Whatever the operand's order, k becomes the contiguous axis, with
// zeros outside `ks`. `Bits` has the size of a value. More zeros may follow, up to a multiple of 64
// lines, or of 32 for values of one byte.
template <class Bits>
__device__ __forceinline__ void fill_by_elements(const Operand& of, int group, Interval rows,
                                                 int lines, int k, Interval ks, uint32_t to) {
  constexpr int kValues = 16 / sizeof(Bits), kBatch = 2 * sizeof(Bits);
  const int thread = threadIdx.x % 128;
  const int chunk = of.k_major ? thread % 8 : thread / 16, own_k = k + chunk * kValues;
  const uint8_t* column = of.data + group * of.group_stride + own_k * of.k_stride;
#pragma unroll 1
  for (int row = of.k_major ? thread / 8 : thread % 16; row < lines; row += 16 * kBatch) {
    Bits values[kBatch][kValues];
#pragma unroll
    for (int i = 0; i < kBatch * kValues; ++i) {
      const int r = rows.begin + row + i / kValues * 16, j = i % kValues;
      const bool real = r < rows.end && own_k + j >= ks.begin && own_k + j < ks.end;
      const uint8_t* from = column + r * of.row_stride + j * of.k_stride;
      values[i / kValues][j] = real ? __ldg(reinterpret_cast<const Bits*>(from)) : 0;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      store_shared(to + swizzled(row + 16 * i, 16 * chunk), bit_cast<uint4>(values[i]));
  }
}

}  // namespace gmg::sm90
