// Rounds activations through FP8, a warp for each run of values that shares a scale.

#include <cuda_fp8.h>

#include "common/math.h"
#include "kernels/quantize.h"
#include "kernels/shared/device/elements.cuh"
#include "kernels/shared/device/launch.cuh"

namespace gmg {
namespace {

constexpr int kWarps = 8;

template <class T>
__global__ void __launch_bounds__(32 * kWarps) round_blocks(const Fp8RoundProblem p) {
  const int blocks = ceil_div(p.k, p.block);
  const int64_t index = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32, row = index / blocks;
  if (row >= p.rows) return;
  const int begin = index % blocks * p.block + threadIdx.x % 32;
  const int end = min(int(index % blocks + 1) * p.block, p.k);
  const T* x = static_cast<const T*>(p.x) + row * p.k;
  float largest = 0.f;
  for (int i = begin; i < end; i += 32) largest = fmaxf(largest, fabsf(x[i]));
  largest = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(largest)));
  const float scale = largest > 0.f ? __fdiv_rn(largest, 448.f) : 1.f;
  for (int i = begin; i < end; i += 32) {
    static_cast<T*>(p.out)[row * p.k + i] = float(__nv_fp8_e4m3(__fdiv_rn(x[i], scale))) * scale;
  }
}

}  // namespace

void round_through_fp8(const Fp8RoundProblem& p, const Stream& stream) {
  if (p.rows == 0 || p.k == 0) return;
  const unsigned blocks = ceil_div(int64_t{p.rows} * ceil_div(p.k, p.block), kWarps);
  with_16_bit_type(p.dtype,
                   [&]<class T>() { launch<round_blocks<T>>(stream, {blocks, 32 * kWarps}, p); });
}

}  // namespace gmg
