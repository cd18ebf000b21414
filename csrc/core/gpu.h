// What the planner knows of a GPU, and where a kernel is launched.
#pragma once

#include <string>

#include "core/tensor.h"

struct CUstream_st;

namespace gmg {

// What a block can have on every GPU from Ampere on.
inline constexpr int kPortableSharedBytes = 99 << 10;

struct Gpu {
  std::string name;
  int capability = 0;  // 90 for an H100
  int sms = 0;
  // Whether it runs the kernels of sm90/. Only then do kernels start early, or take more shared
  // memory than kPortableSharedBytes.
  bool hopper = false;
};

// The GPUs on which the planner picks a kernel.
enum class Home : int { kAnywhere, kHopper, kElsewhere };

inline bool is_home(Home home, const Gpu& gpu) {
  return home == Home::kAnywhere || (home == Home::kHopper) == gpu.hopper;
}

// The GPU that calls on this device's tensors are planned for; see plan/support.h for the CPU's.
// Throws for one that this build cannot serve.
const Gpu& gpu_of(Device device);

struct Stream {
  const Gpu& gpu;
  int device;
  uint64_t context;  // the id of the current CUDA context
  CUstream_st* handle;
};

}  // namespace gmg
