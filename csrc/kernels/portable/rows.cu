// Kernels that gather rows or add up groups of them, at the speed of memory.

#include "kernels/rows.h"
#include "kernels/shared/device/array.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/device/vector.cuh"

namespace gmg {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;

// A warp for each row.
__global__ void __launch_bounds__(kThreads) gather_rows(const RowGather p) {
  using Values = Vector<__half>;
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  launch_dependents();
  grid_dependency_wait();
  if (row >= *p.end) return;
  const __half* from = static_cast<const __half*>(p.x) + int64_t{p.token[row]} * p.k;
  __half* to = static_cast<__half*>(p.out) + row * p.out_stride;
  for (int first = threadIdx.x % 32 * kVector; first < p.k; first += 4 * 32 * kVector) {
    Values values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (const int at = first + i * 32 * kVector; at < p.k)
        values[i] = Values::read(from + at, p.k - at);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (const int at = first + i * 32 * kVector; at < p.k) values[i].write(to + at, p.k - at);
    }
  }
}

// A block for each 64 columns of a group. Eight lanes share a row.
constexpr int kSumThreads = 512, kSumColumns = 8 * kVector, kSumRows = kSumThreads / 8;

template <class T>
__global__ void __launch_bounds__(kSumThreads) sum_rows(const RowSums p) {
  __shared__ float partial[kSumRows][kSumColumns];
  const int group = blockIdx.y, first = blockIdx.x * kSumColumns, own = threadIdx.x % 8 * kVector;
  launch_dependents();
  grid_dependency_wait();
  const int begin = p.ends && group > 0 ? p.ends[group - 1] : 0,
            end = p.ends ? p.ends[group] : p.rows;
  float total[kVector] = {};
#pragma unroll 2
  for (int64_t row = int64_t{begin} + threadIdx.x / 8; row < end; row += kSumRows) {
    const T* from = static_cast<const T*>(p.x.data) + (p.token ? p.token[row] : row) * p.x_stride;
    const auto values = Vector<T>::read(from + first + own, p.n - first - own);
    const float weight = p.weight ? p.weight[row] : 1.f;
#pragma unroll
    for (int i = 0; i < kVector; ++i) total[i] += weight * values[i];
  }
#pragma unroll
  for (int i = 0; i < kVector; ++i) partial[threadIdx.x / 8][own + i] = total[i];
  __syncthreads();
  if (threadIdx.x >= min(kSumColumns, p.n - first)) return;
  float sum = 0.f;
  for (const auto& row : partial) sum += row[threadIdx.x];
  write_float(p.out, int64_t{group} * p.n + first + threadIdx.x, sum);
}

}  // namespace

void add_gather(const RowGather& p, Plan& plan) {
  if (p.rows == 0 || p.k == 0) return;
  plan.add("gather_rows", gather_rows,
           {.blocks = ceil_div(unsigned(p.rows), kWarps), .threads = kThreads, .pdl = true}, p);
}

void add_sums(const RowSums& p, Plan& plan) {
  if (p.groups == 0 || p.n == 0) return;
  const Grid grid{
      .blocks = Blocks(ceil_div(p.n, kSumColumns), p.groups), .threads = kSumThreads, .pdl = true};
  with_float_type(p.x.dtype, [&]<class T>() { plan.add("sum_rows", sum_rows<T>, grid, p); });
}

}  // namespace gmg
