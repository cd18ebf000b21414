// Projects rows to an adapter's rank again in FP32, where their tokens did not fit FP16.

#include "kernels/overflow.h"
#include "kernels/shared/device/array.cuh"
#include "kernels/shared/device/bits.cuh"
#include "kernels/shared/device/pdl.cuh"

namespace gmg {
namespace {

constexpr int kThreads = 256;

// A block for each expert, and a warp for each sum.
__global__ void __launch_bounds__(kThreads)
    repair_projection(const __grid_constant__ Projection p, const bool* in_bf16) {
  launch_dependents();
  grid_dependency_wait();
  const int expert = blockIdx.x, begin = expert > 0 ? p.ends[expert - 1] : 0, end = p.ends[expert];
  const Array x(const_cast<void*>(p.x.data), p.x.token ? DType::kFloat16 : DType::kBFloat16);
#pragma unroll 1
  for (int64_t first = begin; first < end; first += 32) {
    const int64_t own = first + threadIdx.x % 32;
#pragma unroll 1
    for (uint32_t left = __ballot_sync(~0u, own < end && in_bf16[own]); left; left &= left - 1) {
      const int64_t row = first + __ffs(left) - 1, line = p.x.token ? p.x.token[row] : row;
#pragma unroll 1
      for (int j = threadIdx.x / 32; j < p.a.rows; j += kThreads / 32) {
        const uint8_t* a = p.a.data + expert * p.a.group_stride + j * p.a.row_stride;
        float sum = 0.f;
        for (int k = threadIdx.x % 32; k < p.a.k; k += 32)
          sum += read_float(x, line * p.x.stride + k) * float(load<__half>(a + k * p.a.k_stride));
        sum = warp_sum(sum) * p.scale;
        if (threadIdx.x % 32 == 0) static_cast<__nv_bfloat16*>(p.out)[row * p.out_stride + j] = sum;
      }
    }
  }
}

}  // namespace

void add_projection_repair(const Projection& p, const bool* in_bf16, Plan& plan) {
  if (p.a.groups == 0) return;
  plan.add("repair_projection", repair_projection,
           {.blocks = p.a.groups, .threads = kThreads, .pdl = true}, p, in_bf16);
}

}  // namespace gmg
