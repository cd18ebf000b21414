// Quantises to NVFP4, a thread for each block of 16 values.
//
// Every division is IEEE's, so the bits equal those of the CPU path. The global scale ignores
// infinities and NaN; an infinity then saturates, and a NaN makes its own block's scale NaN.

#include <algorithm>
#include <cfloat>

#include "kernels/nvfp4_layout.h"
#include "kernels/quantize.h"
#include "kernels/shared/device/elements.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/formats/e2m1.cuh"

namespace gmg {
namespace {

constexpr int kThreads = 256;
constexpr float kLargestCode = 6.f, kLargestScale = 448.f;
constexpr uint8_t kNanScale = 0x7F;

__global__ void clear_global_scales(const Nvfp4QuantizeProblem p) {
  if (const int i = blockIdx.x * kThreads + threadIdx.x; i < p.matrices) p.global_scale[i] = 0.f;
}

// Non-negative floats order as their bits do, so an integer maximum finds the same scale in any
// order. The scale is never zero, which callers could not invert.
template <class T>
__global__ void __launch_bounds__(kThreads) find_global_scale(const Nvfp4QuantizeProblem p) {
  const int64_t size = int64_t{p.rows} * p.k;
  const T* x = static_cast<const T*>(p.x) + blockIdx.x * size;
  float largest = 0.f;
#pragma unroll 2
  for (int64_t at = (blockIdx.y * kThreads + threadIdx.x) * 8; at < size;
       at += gridDim.y * kThreads * 8) {
    float values[8];
    load_floats(x + at, values);
#pragma unroll
    for (float value : values) largest = isfinite(value) ? fmaxf(largest, fabsf(value)) : largest;
  }
  __shared__ unsigned of_warp[kThreads / 32];
  const float scale = fmaxf(__fdiv_rn(largest, kLargestCode * kLargestScale), FLT_MIN);
  unsigned bits = __reduce_max_sync(~0u, __float_as_uint(scale));
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = bits;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (unsigned other : of_warp) bits = max(bits, other);
  atomicMax(reinterpret_cast<unsigned*>(p.global_scale) + blockIdx.x, bits);
}

// The threads cover the scales' padding too, and zero it.
template <class T>
__global__ void __launch_bounds__(kThreads) quantize_blocks(const Nvfp4QuantizeProblem p) {
  const int atoms_along_k = ceil_div(p.k, nvfp4::kAtomK), padded_blocks = 4 * atoms_along_k;
  const int64_t bytes = nvfp4::swizzled_bytes(p.rows, p.k);
  const unsigned grid_per_matrix = bytes / kThreads, matrix = blockIdx.x / grid_per_matrix;
  const int64_t index = int64_t{blockIdx.x % grid_per_matrix} * kThreads + threadIdx.x;
  const int row = index / padded_blocks, block = index % padded_blocks;

  uint8_t scale = 0;
  if (row < p.rows && block * nvfp4::kBlock < p.k) {
    const int64_t first = (int64_t{matrix} * p.rows + row) * p.k + block * nvfp4::kBlock;
    float values[nvfp4::kBlock], largest = 0.f;
    bool has_nan = false;
    load_floats(static_cast<const T*>(p.x) + first, values);
#pragma unroll
    for (float value : values) largest = fmaxf(largest, fabsf(value)), has_nan |= isnan(value);

    const float global = p.global_scale[matrix];
    const float wanted = largest == 0.f ? 0.f : fabsf(__fdiv_rn(largest, kLargestCode * global));
    scale = has_nan ? kNanScale : __nv_cvt_float_to_fp8(wanted, __NV_SATFINITE, __NV_E4M3);
    const float unit = __low2float(e2m1::scales_to_half(scale)) * global;
    Words<2> codes{};
    if (fabsf(unit) > 0.f) {
#pragma unroll
      for (int i = 0; i < nvfp4::kBlock; ++i) {
        codes[i / 8] |= e2m1::encode(__fdiv_rn(values[i], unit)) << (i % 8 * 4);
      }
    }
    store(p.packed + first / 2, codes);
  }
  p.scales[matrix * bytes + nvfp4::scale_offset(row, block, atoms_along_k)] = scale;
}

}  // namespace

void add_quantize_nvfp4(const Nvfp4QuantizeProblem& p, Plan& plan) {
  if (p.matrices == 0) return;
  with_float_type(p.dtype, [&]<class T>() {
    if (p.find_global_scale) {
      plan.add("clear_global_scales", clear_global_scales,
               {ceil_div(p.matrices, kThreads), kThreads}, p);
      const int64_t shares = std::clamp<int64_t>(ceil_div(int64_t{p.rows} * p.k, kThreads * 16), 1,
                                                 ceil_div(8 * plan.gpu.sms, p.matrices));
      plan.add("find_global_scale", find_global_scale<T>, {Blocks(p.matrices, shares), kThreads},
               p);
    }
    const unsigned blocks = p.matrices * nvfp4::swizzled_bytes(p.rows, p.k) / kThreads;
    if (blocks > 0) plan.add("quantize_blocks", quantize_blocks<T>, {blocks, kThreads}, p);
  });
}

}  // namespace gmg
