// The kernels of each family. An instance file adds its own, so there is no central switch.
#pragma once

#include <algorithm>
#include <limits>
#include <string>
#include <vector>

#include "common/check.h"
#include "common/gpu_spec.h"

namespace gmg {

template <class Kernel>
std::vector<Kernel>& kernels() {
  static std::vector<Kernel> registered;
  return registered;
}

// Keeps a family in order of name, so that no choice depends on the order of linking.
template <class Kernel>
struct Register {
  Register(std::initializer_list<Kernel> instances) {
    auto& family = kernels<Kernel>();
    family.insert(family.end(), instances);
    std::ranges::sort(family, {}, &Kernel::name);
  }
};

// For tests and benchmarks: where a family has a kernel of this name, this thread runs it.
inline thread_local std::string forced_kernel;

template <class Kernel>
bool is_forced() {
  return !forced_kernel.empty() &&
         std::ranges::count(kernels<Kernel>(), forced_kernel, &Kernel::name) > 0;
}

// Portable kernels also run on Hopper, where they are forced.
template <class Kernel>
bool is_candidate(const Kernel& kernel, const GpuSpec& gpu) {
  return is_for(kernel.arch, gpu) || (gpu.hopper && kernel.name == forced_kernel);
}

inline constexpr double kUnsupported = std::numeric_limits<double>::infinity();

// The kernel with the least `cost(kernel)`, which is kUnsupported for one that cannot run.
template <class Kernel, class Cost>
const Kernel& cheapest(Cost cost) {
  const Kernel* best = nullptr;
  double least = kUnsupported;
  for (const Kernel& kernel : kernels<Kernel>()) {
    const double time = cost(kernel);
    if (kernel.name == forced_kernel) {
      require(time < kUnsupported, "forced kernel", kernel.name, " cannot run this problem");
      return kernel;
    }
    if (time < least) best = &kernel, least = time;
  }
  if (!best) throw std::logic_error("this build has no kernel for the problem");
  return *best;
}

}  // namespace gmg
