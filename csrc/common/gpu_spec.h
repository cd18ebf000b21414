// What the planners know of a GPU.
#pragma once

#include <string>

#include "common/tensor.h"

namespace gmg {

// What a block can have on every GPU from Ampere on.
inline constexpr int kPortableSharedBytes = 99 << 10;

struct GpuSpec {
  std::string name;
  int capability = 0;  // 90 for an H100
  int sms = 0;
  // Whether it runs the kernels of sm90/. Only then do kernels use PDL, or take more shared memory
  // than kPortableSharedBytes.
  bool hopper = false;
  // Its memory's bandwidth over an H100's, to whose times the cost models are fitted. It is 1 for
  // the portable kernels, whose models know no other GPU's arithmetic either.
  double memory_speed = 1;

  // Whether the SMs have time to spare for its memory, as an H100's do. An H200's have none.
  bool has_slow_memory() const { return memory_speed < 1.1; }
};

// The GPU that calls on this device's tensors are planned for; see common/support.h for the CPU's.
// Throws for one that this build cannot serve.
const GpuSpec& gpu_of(Device device);

}  // namespace gmg
