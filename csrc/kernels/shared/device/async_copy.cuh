// Copies from global to shared memory that run beside computation (cp.async), and loads from
// shared memory by 32-bit address, which spares the address arithmetic of generic pointers.
#pragma once

#include <cstdint>

#include "kernels/shared/device/bits.cuh"

namespace gmg {

// Each copy writes zeros, and reads nothing, unless `real`.

__device__ __forceinline__ void copy16(uint32_t to, const void* from, bool real) {
  asm volatile(
      "{.reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, "
      "skip;}" ::"r"(to),
      "l"(from), "r"(uint32_t{real}));
}

// Unless `wanted`, does nothing at all, without a branch.
__device__ __forceinline__ void copy16_if(bool wanted, uint32_t to, const void* from, bool real) {
  asm volatile(
      "{.reg .pred p, skip; setp.ne.u32 p, %3, 0; setp.eq.u32 skip, %2, 0;"
      "@p cp.async.cg.shared.global [%0], [%1], 16, skip;}" ::"r"(to),
      "l"(from), "r"(uint32_t{real}), "r"(uint32_t{wanted}));
}

// The mask changes nothing, but hides how the address was made. Where it is a register plus a
// uniform register, ptxas 13.0 encodes this form of the instruction wrongly and the kernel traps.
__device__ __forceinline__ void copy16(uint32_t to, const void* from, bool real, uint64_t policy) {
  to &= ~15u;
  asm volatile(
      "{.reg .pred skip; setp.eq.u32 skip, %2, 0;"
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, skip, %3;}" ::"r"(to),
      "l"(from), "r"(uint32_t{real}), "l"(policy));
}

// Unless `wanted`, does nothing at all.
__device__ __forceinline__ void copy8_if(bool wanted, uint32_t to, const void* from) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global.L2::128B [%0], [%1], "
      "8;}" ::"r"(to),
      "l"(from), "r"(uint32_t{wanted}));
}

__device__ __forceinline__ void copy4(uint32_t to, const void* from, bool real) {
  asm volatile(
      "{.reg .pred skip; setp.eq.u32 skip, %2, 0;"
      "cp.async.ca.shared.global.L2::128B [%0], [%1], 4, skip;}" ::"r"(to),
      "l"(from), "r"(uint32_t{real}));
}

// The first 0 to 4 bytes of a word that lies wholly within its tensor, and zeros after them.
__device__ __forceinline__ void copy4_first(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
               "r"(bytes));
}

// These read as many of their bytes as `available` allows, and fill the rest with zeros.

// Slow, and complete on return. cp.async can take part of a word too, but compute-sanitizer then
// reports the whole word as read, which at the end of a tensor is out of bounds.
__device__ __forceinline__ void copy4_bytewise(uint32_t to, const uint8_t* from, int available) {
  uint32_t word = 0;
#pragma unroll 1
  for (int i = min(available, 4) - 1; i >= 0; --i) word = word << 8 | __ldcg(from + i);
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(word) : "memory");
  __threadfence_block();  // an arrival after copies does not order plain stores
}

// From a multiple of 4.
__device__ __forceinline__ void copy4_partial(uint32_t to, const uint8_t* from, int available) {
  if (available > 0 && available < 4) return copy4_bytewise(to, from, available);
  copy4(to, from, available > 0);
}

// From any address.
__device__ __forceinline__ void copy16_unaligned(uint32_t to, const uint8_t* from, int available) {
#pragma unroll 1
  for (int first = 0; first < 16; first += 4) {
    if (reinterpret_cast<uintptr_t>(from) % 4 == 0 && available - first >= 4) {
      copy4(to + first, from + first, true);
    } else {
      copy4_bytewise(to + first, from + first, available - first);
    }
  }
}

// For data that is read once, so that it does not push out of L2 what will be read again.
__device__ __forceinline__ uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
__device__ __forceinline__ uint64_t evict_normal_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

__device__ __forceinline__ void wait_for_all_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Waits until at most `pending` of this thread's latest commits, 1 to Most, are unfinished.
template <int Max>
__device__ __forceinline__ void wait_for_copies(int pending) {
  if constexpr (Max > 1) {
    if (pending < Max) return wait_for_copies<Max - 1>(pending);
  }
  asm volatile("cp.async.wait_group %0;" ::"n"(Max) : "memory");
}

// One of the arrivals that an mbarrier expects, made once this thread's copies so far have landed.
__device__ __forceinline__ void arrive_after_copies(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(
                   uint32_t(__cvta_generic_to_shared(barrier)))
               : "memory");
}

template <class T>
__device__ __forceinline__ T load_shared(uint32_t address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

template <class T>
__device__ __forceinline__ void store_shared(uint32_t address, const T& value) {
  *static_cast<T*>(__cvta_shared_to_generic(address)) = value;
}

// Four 8 x 16-byte matrices; lanes 8i to 8i + 7 give the rows of matrix i. Lane 4g + c gets word c
// of row g, or if `Transposed` the 16-bit elements (2c, g) and (2c + 1, g).
template <bool Transposed = false>
__device__ __forceinline__ Words<4> load_matrices(uint32_t address) {
  Words<4> m;
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address));
  }
  return m;
}

}  // namespace gmg
