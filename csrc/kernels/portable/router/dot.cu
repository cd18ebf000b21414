// The router's GEMM for one token: a block for each expert, with every load issued before any use.

#include "kernels/routing.h"
#include "kernels/shared/device/array.cuh"
#include "kernels/shared/device/elements.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/device/sentinel.cuh"
#include "kernels/shared/device/vector.cuh"

namespace gmg {
namespace {

constexpr int kMaxWarps = 16, kChunks = 2;  // of eight values, that a thread loads at a time

// With an FP32 weight, K may be anything. With `Pdl`, the weight is on its way to L2 while the
// caller's kernel ends. That outweighs what PDL costs only where a layer follows.
template <class T, class W, bool Pdl>
__global__ void __launch_bounds__(32 * kMaxWarps) router_dot(const RouterProblem p) {
  __shared__ float of_warp[kMaxWarps];
  const T* x = static_cast<const T*>(p.x) + int64_t{blockIdx.x} * p.k;
  const W* weight = static_cast<const W*>(p.weight) + int64_t{blockIdx.y} * p.k;

  if constexpr (Pdl) {
    if (const int k = threadIdx.x * (128 / sizeof(W)); k < p.k) prefetch_l2(weight + k);
    grid_dependency_wait();
  }
  launch_dependents();
  fill_sentinel(p.sentinel, blockIdx.y * blockDim.x + threadIdx.x, gridDim.y * blockDim.x);
  float sums[kChunks] = {};
#pragma unroll 1
  for (int first = 8 * threadIdx.x; first < p.k; first += 8 * kChunks * blockDim.x) {
    Vector<W> a[kChunks];
    Vector<T> b[kChunks];
    const auto read = [&]<bool Whole>(std::bool_constant<Whole>) {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const int k = first + 8 * i * blockDim.x;
        a[i] = Vector<W>::template read<Whole>(weight + k, p.k - k);
        b[i] = Vector<T>::template read<Whole>(x + k, p.k - k);
      }
    };
    sizeof(W) == 2 || p.k % 8 == 0 ? read(std::true_type{}) : read(std::false_type{});
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[i] += a[i][j] * b[i][j];
    }
  }
  float sum = sums[0];
#pragma unroll
  for (int i = 1; i < kChunks; ++i) sum += sums[i];
  sum = warp_sum(sum);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
#pragma unroll
  for (int warp = 1; warp < kMaxWarps; ++warp) sum += 32 * warp < blockDim.x ? of_warp[warp] : 0.f;
  with_element_type<T>(p.out, [&](auto* out) { out[blockIdx.x * p.experts + blockIdx.y] = sum; });
}

void add_router_dot(const RouterKernel& kernel, const RouterProblem& p, Plan& plan) {
  const int warps = std::clamp(ceil_div(p.k, 8 * 32 * kChunks), 1, kMaxWarps);
  with_16_bit_type(p.dtype, [&]<class T>() {
    const bool pdl = p.may_start_early && !p.fp32_weight && plan.gpu.hopper;
    plan.add(kernel.name.c_str(),
             p.fp32_weight ? router_dot<T, float, false>
             : pdl         ? router_dot<T, T, true>
                           : router_dot<T, T, false>,
             {.blocks = Blocks(p.tokens, p.experts), .threads = 32 * warps, .pdl = pdl}, p);
  });
}

const Register<RouterKernel> registered{
    {{"router_dot", Arch::kAny, 1, 1}, 128, 0., add_router_dot},
    {{"router_dot_fp32", Arch::kAny, 1, 1}, 128, 0., add_router_dot, true, false, true}};

}  // namespace
}  // namespace gmg
