// Tells L2 which of its lines are no longer needed.
#pragma once

#include <cstdint>

namespace gmg {

inline constexpr int kL2LineBytes = 128;

// Whether rows of so many bytes consist of whole lines.
inline bool has_whole_lines(const void* data, int64_t row_bytes) {
  return (reinterpret_cast<uintptr_t>(data) | row_bytes) % kL2LineBytes == 0;
}

// For scratch values, which are then never written to memory. The line's bytes are undefined until
// they are written again.
__device__ __forceinline__ void discard_line(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

// Undoes a load's `evict_last` for the line that holds this byte.
__device__ __forceinline__ void release_line(const uint8_t* byte) {
  const uint8_t* line = byte - reinterpret_cast<uintptr_t>(byte) % kL2LineBytes;
  asm volatile("applypriority.global.L2::evict_normal [%0], 128;" ::"l"(line));
}

}  // namespace gmg
