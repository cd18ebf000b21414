// Expands quantised weights to 16 bits, a warp for each row.

#include "core/gradient.h"
#include "device/launch.cuh"
#include "formats/expand.cuh"

namespace gmg {
namespace {

constexpr int kWarps = 8;

template <class T>
__global__ void __launch_bounds__(32 * kWarps) dequantize(const __grid_constant__ Dequantize p) {
  const Weights& w = p.weights;
  const int expert = p.first + blockIdx.y, row = blockIdx.x * kWarps + threadIdx.x / 32;
  allow_next_kernel();
  wait_for_previous_kernel();
  if (row >= w.n || p.counts[expert] == 0) return;
  const WeightLine<T> line(w, expert, row);
  T* to = static_cast<T*>(p.out.data) + (int64_t{blockIdx.y} * w.n + row) * p.out_stride;
#pragma unroll 2
  for (int k = threadIdx.x % 32 * kRun; k < w.k; k += 32 * kRun) {
    float values[kRun];
    line.read(k, w.k, values);
    Run<T>::rounded(values).write(to + k, kRun);
  }
}

}  // namespace

void launch_dequantize(const Dequantize& p, const Stream& stream) {
  const Grid grid{.blocks = dim3(ceil_div(p.weights.n, kWarps), p.experts),
                  .threads = 32 * kWarps,
                  .early = true};
  with_16_bit_type(p.out.dtype, [&]<class T>() { launch<dequantize<T>>(stream, grid, p); });
}

}  // namespace gmg
