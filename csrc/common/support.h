// Which GPUs this build serves, and with which kernels.
#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "common/gpu_spec.h"

namespace gmg {

// Compute capabilities, such as 86, for which the build has machine code, and PTX.
struct Architectures {
  std::vector<int> native, ptx;
  int toolkit;  // the CUDA release that compiled them, such as 13020
};
const Architectures& built_architectures();

// While this is set, in every thread, Hopper is planned for like any other GPU. GMG_PORTABLE=1 sets
// it at first.
extern std::atomic<bool> portable_forced;

// The newest CUDA release that this machine's driver supports, or 0 without one.
int driver_version();
int toolkit_version();

// Why a build cannot serve any GPU under this driver, or this GPU, and the remedy; or empty. The
// driver 0 stands for any.
std::string driver_refusal(int driver, const Architectures& built = built_architectures());
std::string refusal(const std::string& name, int capability, int driver,
                    const Architectures& built = built_architectures());

// Both ways to plan for one GPU. Throws its refusal.
class ServedGpu {
 public:
  ServedGpu(const std::string& name, int capability, int sms, int driver = 0,
            double memory_speed = 1);
  const GpuSpec& current() const { return portable_forced.load() ? portable_ : own_; }

 private:
  GpuSpec portable_, own_;
};

// For tensors that are on no GPU, this thread plans for the described one, or else for an H100.
inline thread_local std::optional<GpuSpec> described_gpu;
const GpuSpec& imagined_gpu();

}  // namespace gmg
