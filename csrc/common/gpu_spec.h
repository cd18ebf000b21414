// What the planner knows of a GPU, and where a kernel is launched.
#pragma once

#include <string>

#include "common/tensor.h"

struct CUstream_st;

namespace gmg {

// What a block can have on every GPU from Ampere on.
inline constexpr int kPortableSharedBytes = 99 << 10;

struct GpuSpec {
  std::string name;
  int capability = 0;  // 90 for an H100
  int sms = 0;
  // Whether it runs the kernels of sm90/. Only then do kernels start early, or take more shared
  // memory than kPortableSharedBytes.
  bool hopper = false;
};

// The GPUs on which the planner picks a kernel.
enum class Arch : int { kAny, kSm90, kPortable };

inline bool is_for(Arch arch, const GpuSpec& gpu) {
  return arch == Arch::kAny || (arch == Arch::kSm90) == gpu.hopper;
}

// The GPU that calls on this device's tensors are planned for; see common/support.h for the CPU's.
// Throws for one that this build cannot serve.
const GpuSpec& gpu_of(Device device);

struct Stream {
  const GpuSpec& gpu;
  int device;
  uint64_t context;  // the id of the current CUDA context
  CUstream_st* handle;
};

}  // namespace gmg
