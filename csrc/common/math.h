// Integer helpers for the host and the device.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define GMG_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define GMG_HOST_DEVICE inline
#endif

namespace gmg {

template <class A, class B>
GMG_HOST_DEVICE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
GMG_HOST_DEVICE constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

// Whether 0 <= index < count, for a count that is not negative.
GMG_HOST_DEVICE constexpr bool in_range(int index, int count) {
  return static_cast<unsigned>(index) < static_cast<unsigned>(count);
}

// Divides by a number that the host knows, in three instructions where the device would take
// twenty. Exact for dividends below 2^31.
struct Divisor {
  uint32_t value = 1, multiplier = 1u << 31, shift = 31;

  Divisor() = default;
  explicit Divisor(uint32_t divisor) : value(divisor) {
    while ((uint64_t{1} << (shift - 31)) < divisor) ++shift;
    multiplier = ceil_div(uint64_t{1} << shift, divisor);
  }

  GMG_HOST_DEVICE uint32_t divide(uint32_t dividend) const {
    return uint64_t{dividend} * multiplier >> shift;
  }
};

}  // namespace gmg
