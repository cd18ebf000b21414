// Passes 16-bit values between the blocks of one kernel with no flag or fence. The memory starts as
// a sentinel, the NaN that has every bit set. No conversion gives that, so a reader can poll until
// it changes.
#pragma once

#include "kernels/routing.h"
#include "kernels/shared/device/bits.cuh"

namespace gmg {

// By all threads of a grid, of which this is number `thread`.
__device__ __forceinline__ void fill_sentinel(const Sentinel& sentinel, uint32_t thread,
                                              uint32_t threads) {
#pragma unroll 1
  for (uint32_t i = thread; i < sentinel.chunks; i += threads)
    static_cast<uint4*>(sentinel.data)[i] = {~0u, ~0u, ~0u, ~0u};
}

template <class T>
__device__ __forceinline__ void publish(T* to, T value) {
  asm volatile("st.relaxed.gpu.global.b16 [%0], %1;" ::"l"(to), "h"(bit_cast<uint16_t>(value))
               : "memory");
}

// Eight values, of which some may still be the sentinel.
__device__ __forceinline__ uint4 peek(const void* from) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from)
               : "memory");
  return v;
}

__device__ __forceinline__ bool has_sentinel(const uint4& v) {
  const uint32_t most = __vmaxu2(__vmaxu2(v.x, v.y), __vmaxu2(v.z, v.w));
  return most >= 0xFFFF0000 || (most & 0xFFFF) == 0xFFFF;
}

// Eight values, once all have been published.
__device__ __forceinline__ uint4 await_published(const void* from) {
  uint4 v;
  do v = peek(from);
  while (has_sentinel(v));
  return v;
}

}  // namespace gmg
