// Programmatic dependent launch (PDL).
//
// On Hopper, a kernel that is launched with PDL may start while the previous one still runs. It
// must call grid_dependency_wait() before it touches memory that an unfinished kernel may use; an
// L2 prefetch is always safe. After a kernel that never calls launch_dependents(), as most of a
// caller's do not, PDL costs 0.3 us. So it is mostly for the later kernels of our own plans.
#pragma once

#include <algorithm>

#include "common/math.h"
#include "kernels/shared/device/runtime.h"

namespace gmg {

__device__ __forceinline__ void grid_dependency_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this, the next kernel may start and run up to its own wait.
__device__ __forceinline__ void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ __forceinline__ void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// With PDL, a kernel's blocks crowd onto the first SMs that the previous kernel leaves, and each SM
// reads L2 at a limited rate. With this much shared memory each, they spread over all SMs.
inline int spreading_bytes(int64_t blocks, const GpuSpec& gpu) {
  constexpr int kOfSm = 228 << 10, kMaxOnSm = 16;
  const int64_t on_sm = ceil_div(blocks, gpu.sms);
  return gpu.hopper && on_sm > 0 && on_sm <= kMaxOnSm ? kOfSm / (on_sm + 1) : 0;
}

}  // namespace gmg
