// Vectors of up to eight adjacent values of a row, for kernels that take any size and alignment.
#pragma once

#include "kernels/shared/device/elements.cuh"

namespace gmg {

inline constexpr int kVector = 8;

template <class T>
struct alignas(16) Vector {
  T value[kVector];
  struct Bits {
    uint4 chunk[sizeof(T) / 2];
  };

  // Of the values from `from` on, `count` exist. The others read as zero. With `Whole`, the caller
  // knows that all or none exist, and that they are aligned.
  template <bool Whole = false>
  __device__ __forceinline__ static Vector read(const T* from, int count) {
    if constexpr (Whole) {
      Bits bits{};
      if (count > 0) bits = load<Bits>(from);
      return bit_cast<Vector>(bits);
    } else {
      if (count >= kVector && reinterpret_cast<uintptr_t>(from) % 16 == 0)
        return bit_cast<Vector>(load<Bits>(from));
      Vector vector;
#pragma unroll
      for (int i = 0; i < kVector; ++i) vector.value[i] = i < count ? from[i] : T(0.f);
      return vector;
    }
  }

  __device__ __forceinline__ static Vector rounded(const float* values) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kVector; ++i) vector.value[i] = T(values[i]);
    return vector;
  }

  template <bool Whole = false>
  __device__ __forceinline__ void write(T* to, int count) const {
    if (count >= kVector && (Whole || reinterpret_cast<uintptr_t>(to) % 16 == 0))
      return store(to, bit_cast<Bits>(*this));
#pragma unroll
    for (int i = 0; i < kVector && !Whole; ++i) {
      if (i < count) to[i] = value[i];
    }
  }

  __device__ __forceinline__ float operator[](int i) const { return float(value[i]); }
};

// Up to `Count` bytes from any address, and zeros after them.
template <int Count>
__device__ __forceinline__ Words<Count / 4> read_bytes(const uint8_t* from, int available) {
  if (available >= Count && reinterpret_cast<uintptr_t>(from) % Count == 0)
    return load<Words<Count / 4>>(from);
  Words<Count / 4> words{};
#pragma unroll
  for (int i = 0; i < Count; ++i) words[i / 4] |= (i < available ? from[i] : 0) << i % 4 * 8;
  return words;
}

}  // namespace gmg
