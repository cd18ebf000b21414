// Loads from global memory that stay where they are written, far ahead of their use.
#pragma once

#include "kernels/shared/device/async_copy.cuh"

namespace gmg {

// For data that is read once. Gives zeros unless `real`.
__device__ __forceinline__ Words<4> load_once(const void* from, bool real) {
  Words<4> w{};
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %5, 0;"
      "@p ld.global.nc.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %6;}"
      : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
      : "l"(from), "r"(uint32_t{real}), "l"(evict_first_policy()));
  return w;
}

// The same from a multiple of 8 bytes, in halves, of which `bytes` exist.
__device__ __forceinline__ Words<4> load_halves_once(const uint8_t* from, int bytes) {
  Words<4> w{};
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    asm volatile(
        "{.reg .pred p; setp.gt.s32 p, %3, 0; @p ld.global.nc.L2::128B.v2.u32 {%0, %1}, [%2];}"
        : "+r"(w[i]), "+r"(w[i + 1])
        : "l"(from + 4 * i), "r"(bytes - 4 * i));
  }
  return w;
}

// As load_once, for data that other blocks read too.
__device__ __forceinline__ Words<4> load_chunk(const void* from, bool real) {
  Words<4> w{};
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %5, 0;"
      "@p ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
      : "l"(from), "r"(uint32_t{real}));
  return w;
}

// The same through L1. These loads go out in the order in which they are written.
__device__ __forceinline__ Words<4> load_in_order(const void* from, bool real) {
  Words<4> w{};
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %5, 0;"
      "@p ld.relaxed.cta.global.v4.u32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
      : "l"(from), "r"(uint32_t{real})
      : "memory");
  return w;
}

// One, two or four bytes. Gives `value` unless `real`.
template <class T>
__device__ __forceinline__ uint32_t load_ahead(const void* from, bool real, uint32_t value = 0) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.L2::128B.u%3 %0, [%1];}"
               : "+r"(value)
               : "l"(from), "r"(uint32_t{real}), "n"(8 * sizeof(T)));
  return value;
}

}  // namespace gmg
