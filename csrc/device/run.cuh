// Runs of up to eight adjacent values of a row, for kernels that take any size and alignment.
#pragma once

#include "device/elements.cuh"

namespace gmg {

inline constexpr int kRun = 8;

template <class T>
struct alignas(16) Run {
  T value[kRun];
  struct Bits {
    uint4 chunk[sizeof(T) / 2];
  };

  // Of the values from `from` on, `count` exist. The others read as zero. With `Whole`, the caller
  // knows that all or none exist, and that they are aligned.
  template <bool Whole = false>
  __device__ __forceinline__ static Run read(const T* from, int count) {
    if constexpr (Whole) {
      Bits bits{};
      if (count > 0) bits = load<Bits>(from);
      return bit_cast<Run>(bits);
    } else {
      if (count >= kRun && reinterpret_cast<uintptr_t>(from) % 16 == 0)
        return bit_cast<Run>(load<Bits>(from));
      Run run;
#pragma unroll
      for (int i = 0; i < kRun; ++i) run.value[i] = i < count ? from[i] : T(0.f);
      return run;
    }
  }

  __device__ __forceinline__ static Run rounded(const float* values) {
    Run run;
#pragma unroll
    for (int i = 0; i < kRun; ++i) run.value[i] = T(values[i]);
    return run;
  }

  template <bool Whole = false>
  __device__ __forceinline__ void write(T* to, int count) const {
    if (count >= kRun && (Whole || reinterpret_cast<uintptr_t>(to) % 16 == 0))
      return store(to, bit_cast<Bits>(*this));
#pragma unroll
    for (int i = 0; i < kRun && !Whole; ++i) {
      if (i < count) to[i] = value[i];
    }
  }

  __device__ __forceinline__ float operator[](int i) const { return float(value[i]); }
};

}  // namespace gmg
