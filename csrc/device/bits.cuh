// Bit-level helpers for kernels.
#pragma once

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
