// Expands quantised weights to 16 bits, a warp for each row.

#include "kernels/gradient.h"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/formats/expand.cuh"

namespace gmg {
namespace {

constexpr int kWarps = 8;

template <class T>
__global__ void __launch_bounds__(32 * kWarps) dequantize(const __grid_constant__ Dequantize p) {
  const Operand& w = p.weights;
  const int expert = p.first + blockIdx.y, row = blockIdx.x * kWarps + threadIdx.x / 32;
  launch_dependents();
  grid_dependency_wait();
  if (row >= w.rows || p.counts[expert] == 0) return;
  const WeightLine<T> line(w, expert, row);
  T* to = static_cast<T*>(p.out.data) + (int64_t{blockIdx.y} * w.rows + row) * p.out_stride;
#pragma unroll 2
  for (int k = threadIdx.x % 32 * kVector; k < w.k; k += 32 * kVector) {
    float values[kVector];
    line.read(k, w.k, values);
    Vector<T>::rounded(values).write(to + k, kVector);
  }
}

}  // namespace

void add_dequantize(const Dequantize& p, Plan& plan) {
  const Grid grid{.blocks = Blocks(ceil_div(p.weights.rows, kWarps), p.experts),
                  .threads = 32 * kWarps,
                  .pdl = true};
  with_16_bit_type(p.out.dtype, [&]<class T>() { plan.add("dequantize", dequantize<T>, grid, p); });
}

}  // namespace gmg
