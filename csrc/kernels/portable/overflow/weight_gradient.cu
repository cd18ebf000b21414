// Sums an expert's weight gradient again in FP32, where some of its rows did not fit FP16.

#include <algorithm>

#include "kernels/overflow.h"
#include "kernels/shared/device/array.cuh"
#include "kernels/shared/device/bits.cuh"
#include "kernels/shared/device/pdl.cuh"

namespace gmg {
namespace {

// A thread has 4 x 4 of a square tile's sums.
constexpr int kSide = 64, kStep = 32, kThreads = kSide * kSide / 16;

__global__ void __launch_bounds__(kThreads)
    repair_weight_gradient(const __grid_constant__ WeightGradientRepair p) {
  __shared__ __align__(16) float left[kStep][kSide], right[kStep][kSide];
  launch_dependents();
  grid_dependency_wait();
  const int expert = blockIdx.y, begin = expert > 0 ? p.ends[expert - 1] : 0, end = p.ends[expert];
  bool found = false;
  for (int row = begin + threadIdx.x; row < end; row += kThreads) found |= p.in_bf16[row];
  if (!__syncthreads_or(found)) return;

  const int across = ceil_div(p.right_width, kSide), own = threadIdx.x % kSide;
  const int own_i = threadIdx.x / 16 * 4, own_j = threadIdx.x % 16 * 4;
  const auto read = [&](const RowView& of, int row, int column) {
    const Array values(const_cast<void*>(of.data),
                       !of.token && p.in_bf16[row] ? DType::kBFloat16 : DType::kFloat16);
    return read_float_or(values, (of.token ? of.token[row] : row) * of.stride + column, 1.f);
  };
#pragma unroll 1
  for (int64_t tile = blockIdx.x; tile / across * kSide < p.left_width; tile += gridDim.x) {
    const int first_i = tile / across * kSide, first_j = tile % across * kSide;
    float sums[16] = {};
#pragma unroll 1
    for (int first = begin; first < end; first += kStep) {
#pragma unroll 4
      for (int r = threadIdx.x / kSide; r < kStep; r += kThreads / kSide) {
        const int row = min(first + r, end - 1);
        const float a = read(p.left, row, min(first_i + own, p.left_width - 1)),
                    b = read(p.right, row, min(first_j + own, p.right_width - 1));
        left[r][own] = first + r < end ? a : 0.f, right[r][own] = first + r < end ? b : 0.f;
      }
      __syncthreads();
#pragma unroll 8
      for (int r = 0; r < kStep; ++r) {
        const auto a = load<Words<4>>(left[r] + own_i), b = load<Words<4>>(right[r] + own_j);
#pragma unroll
        for (int n = 0; n < 16; ++n)
          sums[n] += __uint_as_float(a[n / 4]) * __uint_as_float(b[n % 4]);
      }
      __syncthreads();
    }
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      const int64_t i = first_i + own_i + n / 4, j = first_j + own_j + n % 4;
      if (i >= p.left_width || j >= p.right_width) continue;
      const int64_t place = p.transposed ? j * p.left_width + i : i * p.right_width + j;
      write_float(p.out, int64_t{expert} * p.left_width * p.right_width + place, sums[n]);
    }
  }
}

}  // namespace

void add_weight_gradient_repair(const WeightGradientRepair& p, Plan& plan) {
  const int64_t tiles = int64_t{ceil_div(p.left_width, kSide)} * ceil_div(p.right_width, kSide);
  if (!p.out.data || tiles == 0 || p.experts == 0) return;
  // Enough blocks for a few experts to fill the GPU, and few enough to leave quickly.
  const unsigned blocks = std::min<int64_t>(tiles, ceil_div(16 * plan.gpu.sms, p.experts));
  plan.add("repair_weight_gradient", repair_weight_gradient,
           {.blocks = Blocks(blocks, p.experts), .threads = kThreads, .pdl = true}, p);
}

}  // namespace gmg
