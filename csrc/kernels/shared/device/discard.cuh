// Drops scratch values from L2 once they have been read, so that they are never written to memory.
#pragma once

#include <cstdint>

namespace gmg {

inline constexpr int kL2LineBytes = 128;

// Whether rows of so many bytes consist of whole lines.
inline bool has_whole_lines(const void* data, int64_t row_bytes) {
  return (reinterpret_cast<uintptr_t>(data) | row_bytes) % kL2LineBytes == 0;
}

// The line's bytes are undefined until they are written again.
__device__ __forceinline__ void discard_line(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

}  // namespace gmg
