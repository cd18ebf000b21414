// Helpers for registers and their bits.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>
#include <cstring>

namespace gmg {

template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// The bits of `set` where the mask is set and of `clear` elsewhere. In PTX, because the compiler
// would merge the mask with later ones and spend more instructions.
__device__ __forceinline__ uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(result) : "r"(set), "r"(clear), "r"(mask));
  return result;
}

// PTX's own, in which the top bit of a selector's nibble spreads that byte's sign.
__device__ __forceinline__ uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(selector));
  return result;
}

// A template, so that only a module that reads it gets a bank of constants.
template <class T>
static __constant__ T powers_of_two[9] = {1, 2, 4, 8, 16, 32, 64, 128, 256};

// A word that shifts left by multiplying. ptxas balances shifts between the ALU and the multiplier
// over a whole kernel, so beside a long epilogue it overloads the ALU in the main loop. Reading the
// factors costs a cache miss, which a short kernel cannot afford.
struct MultipliedWord {
  uint32_t bits;

  __device__ operator uint32_t() const { return bits; }
  template <class Int>
  __device__ uint32_t operator<<(Int places) const {
    return bits * powers_of_two<Int>[places];
  }
};

// The same bits in every lane.
__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// By a whole warp: the sum of each `Lanes` adjacent lanes. Neighbours are added first.
template <int Lanes>
__device__ __forceinline__ float sum_of_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2)
    value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// An inclusive scan over the warp.
template <class T, class Combine>
__device__ __forceinline__ T scan_lanes(T value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T other = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % 32 >= distance) value = combine(value, other);
  }
  return value;
}

// Two BF16 products.
__device__ __forceinline__ uint32_t times_bfloat(uint32_t pair, __nv_bfloat16 factor) {
  return bit_cast<uint32_t>(__hmul2(bit_cast<__nv_bfloat162>(pair), __bfloat162bfloat162(factor)));
}

__device__ __forceinline__ __nv_bfloat16 bfloat_power_of_two(int exponent) {
  return __ushort_as_bfloat16((127 + exponent) << 7);
}

// Registers that move to and from memory in one access.
template <int Count>
struct alignas(4 * Count) Words {
  uint32_t word[Count];
  __device__ __forceinline__ uint32_t& operator[](int index) { return word[index]; }
  __device__ __forceinline__ uint32_t operator[](int index) const { return word[index]; }
};

template <class T>
__device__ __forceinline__ T load(const void* address) {
  return *static_cast<const T*>(address);
}

template <class T>
__device__ __forceinline__ void store(void* address, const T& value) {
  *static_cast<T*>(address) = value;
}

}  // namespace gmg
