// Quantises to E4M3. A few threads take each scale group, and keep its first values in registers
// between finding the scale and using it.

#include <cuda_fp8.h>

#include <bit>

#include "kernels/quantize.h"
#include "kernels/shared/device/array.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/device/sync.cuh"
#include "kernels/shared/epilogue/arithmetic.cuh"

namespace gmg {
namespace {

constexpr int kThreads = 256, kKept = 4;

// `Width` adjacent values: eight where all scale groups are aligned, else one.
template <class T, int Width>
struct Values {
  struct alignas(Width == 1 ? sizeof(T) : 16) Packed {
    T value[Width];
  } packed{};

  __device__ __forceinline__ void fetch(const T* from) { packed = load<Packed>(from); }

  __device__ __forceinline__ float largest_up_to(float limit, float so_far) const {
#pragma unroll
    for (float v : packed.value) so_far = fabsf(v) <= limit ? fmaxf(so_far, fabsf(v)) : so_far;
    return so_far;
  }

  __device__ __forceinline__ void write_rounded(T* to, float scale) const {
    Packed result;
#pragma unroll
    for (int i = 0; i < Width; ++i)
      result.value[i] = float(__nv_fp8_e4m3(__fdiv_rn(packed.value[i], scale))) * scale;
    store(to, result);
  }

  __device__ __forceinline__ void write_codes(uint8_t* out, int64_t at, float scale,
                                              bool permutes) const {
    const auto& value = packed.value;
    if constexpr (Width == 1) {
      out[at] = __nv_cvt_float_to_fp8(__fdiv_rn(value[0], scale), __NV_SATFINITE, __NV_E4M3);
    } else {
      const auto codes_of = [&](auto scaled) {
        uint16_t pairs[Width / 2];
#pragma unroll
        for (int i = 0; i < Width; i += 2)
          pairs[i / 2] = __nv_cvt_float2_to_fp8x2({scaled(value[i]), scaled(value[i + 1])},
                                                  __NV_SATFINITE, __NV_E4M3);
        return bit_cast<uint2>(pairs);
      };
      if (!permutes) return store(out + at, codes_of([&](float v) { return __fdiv_rn(v, scale); }));
      // Only a GEMM reads these, so they need not have the CPU's bits.
      const uint2 codes =
          codes_of([inverse = __fdividef(1.f, scale)](float v) { return v * inverse; });
      out += at - (at & 31) / 2;
      store(out, __byte_perm(codes.x, codes.y, 0x6420));
      store(out + 16, __byte_perm(codes.x, codes.y, 0x7531));
    }
  }
};

// By a whole block. The scale groups are numbered within the rows from `first_row` on, of which
// `rows` count.
template <class T, int Width>
__device__ __forceinline__ void quantize_some(const Fp8QuantizeProblem& p, int log_threads,
                                              int64_t first_group, int64_t first_row, int rows) {
  __shared__ float of_warp[kThreads / 32];
  const int threads = 1 << log_threads, first = (threadIdx.x & (threads - 1)) * Width,
            step = threads * Width;
  const int64_t group = first_group + (threadIdx.x >> log_threads), own_row = group / p.blocks,
                row = first_row + own_row;
  const int begin = (group - own_row * p.blocks) * p.block,
            size = own_row < rows ? min(p.block, p.k - begin) : 0;
  const T* x = static_cast<const T*>(p.x) + row * p.k + begin;

  const auto for_the_rest = [&](auto visit) {
#pragma unroll 2
    for (int at = first + kKept * step; at < size; at += step) {
      Values<T, Width> values;
      values.fetch(x + at);
      visit(values, at);
    }
  };

  Values<T, Width> kept[kKept];
  const float limit = p.saturates ? FLT_MAX : INFINITY;
  float largest = 0.f;
#pragma unroll
  for (int i = 0; i < kKept; ++i) {
    if (first + i * step < size) kept[i].fetch(x + first + i * step);
  }
#pragma unroll
  for (const auto& values : kept) largest = values.largest_up_to(limit, largest);
  for_the_rest([&](const auto& values, int) { largest = values.largest_up_to(limit, largest); });
  for (int distance = min(threads, 32) / 2; distance > 0; distance /= 2)
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, distance));
  if (threads > 32) {
    of_warp[threadIdx.x / 32] = largest;
    __syncthreads();
    for (int i = 1; i < threads / 32; ++i) largest = fmaxf(largest, of_warp[threadIdx.x / 32 ^ i]);
  }

  const float scale = fp8_scale<true>(largest);
  if (p.scales && first == 0 && own_row < rows) p.scales[first_row * p.blocks + group] = scale;
  const auto write = [&](const Values<T, Width>& values, int64_t at) {
    at += row * p.k + begin;
    p.scales ? values.write_codes(static_cast<uint8_t*>(p.out), at, scale, p.permutes)
             : values.write_rounded(static_cast<T*>(p.out) + at, scale);
  };
#pragma unroll
  for (int i = 0; i < kKept; ++i) {
    if (first + i * step < size) write(kept[i], first + i * step);
  }
  for_the_rest(write);
}

// By a whole block: waits for the groups that have any of the rows [first, end).
__device__ __forceinline__ void await_rows(const StoredGroups& of, int64_t first, int64_t end) {
#pragma unroll 1
  for (int group = threadIdx.x; group < of.groups; group += kThreads) {
    const int own_first = group > 0 ? of.ends[group - 1] : 0, own_end = of.ends[group];
    if (own_first >= end || own_end <= first) continue;
    while (load_and_acquire(of.stored + group) != (own_end - own_first) * of.tiles)
      __nanosleep(200);
  }
  __syncthreads();
}

// Left to itself, ptxas gives the unaligned kernel too few registers, and spills.
template <class T, int Width, bool Masked>
__global__ void __launch_bounds__(kThreads, Width == 1 || Masked ? 3 : 0)
    quantize_groups(const Fp8QuantizeProblem p, int log_threads) {
  // The kernel after a rounding may read its result before it waits.
  if (p.scales) launch_dependents();
  const int64_t each = kThreads >> log_threads;
  if constexpr (Masked) {
    const int rows = live_rows(p.live, p.rows);
#pragma unroll 1
    for (int64_t first = blockIdx.x * each; first < int64_t{rows} * p.blocks;
         first += gridDim.x * each) {
      quantize_some<T, Width>(p, log_threads, first, int64_t{blockIdx.y} * p.rows, rows);
      __syncthreads();
    }
  } else {
    if (p.awaited.stored) await_rows(p.awaited, blockIdx.x * each, (blockIdx.x + 1) * each);
    quantize_some<T, Width>(p, log_threads, blockIdx.x * each, 0, p.rows);
  }
  if (blockIdx.x == 0) grid_dependency_wait();
}

template <class T, int Width>
void add_quantize(const Fp8QuantizeProblem& p, Plan& plan) {
  const unsigned threads = std::clamp(ceil_div(p.block, kKept * Width), 1, kThreads);
  const int log_threads = std::bit_width(threads - 1);
  const unsigned blocks = ceil_div(int64_t{p.rows} * p.blocks, kThreads >> log_threads);
  plan.add(p.scales ? "quantize_fp8" : "round_through_fp8",
           p.live.counts.data ? quantize_groups<T, Width, sizeof(T) == 2>
                              : quantize_groups<T, Width, false>,
           {.blocks = p.live.grid(blocks, plan.gpu), .threads = kThreads, .pdl = p.beside}, p,
           log_threads);
}

}  // namespace

void add_quantize_fp8(const Fp8QuantizeProblem& p, Plan& plan) {
  if (p.rows == 0 || p.blocks == 0) return;
  const bool aligned = (p.k | p.block) % 8 == 0 && reinterpret_cast<uintptr_t>(p.x) % 16 == 0 &&
                       reinterpret_cast<uintptr_t>(p.out) % (p.scales ? 8 : 16) == 0;
  with_float_type(p.dtype, [&]<class T>() {
    aligned ? add_quantize<T, 8>(p, plan) : add_quantize<T, 1>(p, plan);
  });
}

}  // namespace gmg
