// Kernel launches.
//
// On Hopper, a kernel that is launched `early` may start while the previous one still runs. It
// must call grid_dependency_wait() before it touches memory that an unfinished kernel may use;
// an L2 prefetch is always safe. After a kernel that never calls launch_dependents(), as most of a
// caller's do not, launching early costs 0.3 us. So it is for the later kernels of our own paths.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <vector>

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

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;  // blocks along y
  bool pdl = false;
};

// An early kernel's blocks crowd onto the first SMs that the previous kernel leaves, and each SM
// reads L2 at a limited rate. With this much shared memory each, they spread over all SMs.
inline int spreading_bytes(int64_t blocks, const GpuSpec& gpu) {
  constexpr int kOfSm = 228 << 10, kMaxOnSm = 16;
  const int64_t on_sm = ceil_div(blocks, gpu.sms);
  return gpu.hopper && on_sm > 0 && on_sm <= kMaxOnSm ? kOfSm / (on_sm + 1) : 0;
}

// Lifts a kernel's limit on dynamic shared memory to all that it can have, once for each context.
// Returns the bytes of its static shared memory.
template <auto Kernel>
int allow_all_shared_memory(const Stream& stream) {
  thread_local std::vector<uint64_t> done;
  thread_local int static_bytes;
  if (std::find(done.begin(), done.end(), stream.context) != done.end()) return static_bytes;
  int most = 0;
  cudaFuncAttributes attributes;
  check_cuda(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, stream.device),
             "read the GPU's properties");
  check_cuda(cudaFuncGetAttributes(&attributes, Kernel), "load a kernel");
  static_bytes = attributes.sharedSizeBytes;
  check_cuda(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  most - static_bytes),
             "reserve shared memory");
  done.push_back(stream.context);
  return static_bytes;
}

template <auto Kernel, class... Args>
void launch(const Stream& stream, const Grid& grid, const Args&... args) {
  const int shared_bytes =
      grid.shared_bytes > 0 ? grid.shared_bytes + allow_all_shared_memory<Kernel>(stream) : 0;
  // So that what other GPUs would refuse also fails where the portable kernels are forced.
  if (!stream.gpu.hopper && (shared_bytes > kPortableSharedBytes || grid.cluster > 1))
    throw std::logic_error("a kernel was planned with more than this GPU has");
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{grid.blocks,   dim3(grid.threads), size_t(grid.shared_bytes),
                            stream.handle, attributes,         0};
  if (grid.pdl && stream.gpu.hopper) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {1, static_cast<unsigned>(grid.cluster), 1};
  }
  check_cuda(cudaLaunchKernelEx(&config, Kernel, args...), "launch a kernel");
}

}  // namespace gmg
