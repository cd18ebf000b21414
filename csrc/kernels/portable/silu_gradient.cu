// SiluGradient after a GEMM that could not apply it, with the bits that the epilogue gives.
//
// The last rows come first, since L2 still holds them, and the next GEMM starts with the first.

#include "kernels/gradient.h"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/epilogue/silu_backward.cuh"

namespace gmg {
namespace {

constexpr int kThreads = 256, kLanes = SiluGradient::kPartColumns / kVector;  // of a part

template <class T>
__global__ void __launch_bounds__(kThreads)
    silu_gradient(const __grid_constant__ SiluGradientRows p) {
  const uint32_t parts = SiluGradient::parts_of(p.width);
  const int64_t part =
      int64_t{gridDim.x - 1 - blockIdx.x} * (kThreads / kLanes) + threadIdx.x / kLanes;
  const int64_t row = part / parts;
  const int column = ((part - row * parts) * kLanes + threadIdx.x % kLanes) * kVector;
  launch_dependents();
  grid_dependency_wait();
  const bool exists = row < *p.rows && column < p.width;
  float dot = 0.f;
  if (exists) {
    const int64_t gates = 2 * row * p.width + column;
    const T* z = static_cast<const T*>(p.through.z) + gates;
    T *dz = static_cast<T*>(p.through.dz) + gates,
      *h = static_cast<T*>(p.h) + row * p.width + column;
    const auto read = [](const T* from) { return Vector<T>::template read<true>(from, kVector); };
    const SiluBackward<T> found(read(h), read(z), read(z + p.width), p.through.weight[row]);
    store(dz, found.for_gate), store(dz + p.width, found.for_up), store(h, found.h);
    dot = found.dot;
  }
  dot = sum_of_lanes<kLanes>(dot);
  if (exists && threadIdx.x % kLanes == 0) p.through.dots[part] = dot;
}

}  // namespace

void add_silu_gradient(const SiluGradientRows& p, Plan& plan) {
  const int64_t parts = int64_t{p.slots} * SiluGradient::parts_of(p.width);
  with_16_bit_type(p.dtype, [&]<class T>() {
    plan.add("silu_gradient", silu_gradient<T>,
             {.blocks = ceil_div(parts, kThreads / kLanes), .threads = kThreads, .pdl = true}, p);
  });
}

}  // namespace gmg
