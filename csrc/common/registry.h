// The kernels of each family. An instance file adds its own, so there is no central switch.
#pragma once

#include <algorithm>
#include <cctype>
#include <limits>

#include "common/check.h"
#include "common/plan.h"
#include "common/quant_spec.h"

namespace gmg {

// The GPUs on which the planner picks a kernel. A portable one can also be forced on Hopper.
enum class Arch : int { kAny, kSm90, kPortable };

// What the kernels of all families have.
struct Kernel {
  std::string name;
  Arch arch;
  int tokens, weight_rows;  // the most that a block takes at a time
};

template <class Family>
std::vector<Family>& kernels() {
  static std::vector<Family> registered;
  return registered;
}

// Keeps a family in order of name, so that no choice depends on the order of linking.
template <class Family>
struct Register {
  Register(std::initializer_list<Family> instances) {
    auto& family = kernels<Family>();
    family.insert(family.end(), instances);
    std::ranges::sort(family, {}, &Kernel::name);
  }
};

// Such as "single_nvfp4_bfloat16".
template <class... Parts>
std::string kernel_name(const Parts&... parts) {
  std::string name = concat(concat("_", parts)...).substr(1);
  for (char& letter : name) letter = std::tolower(letter);
  return name;
}

template <class Family>
bool is_forced(const Plan& plan) {
  return !plan.policy.forced.empty() &&
         std::ranges::count(kernels<Family>(), plan.policy.forced, &Kernel::name) > 0;
}

inline bool is_candidate(const Kernel& kernel, const Plan& plan) {
  if (kernel.arch != Arch::kPortable) return kernel.arch == Arch::kAny || plan.gpu.hopper;
  return !plan.gpu.hopper || plan.forces(kernel.name);
}

inline constexpr double kUnsupported = std::numeric_limits<double>::infinity();

// The forced kernel if it can run, else the one with the least `cost(kernel)`. That is kUnsupported
// for a kernel that cannot run, and the result is null if none can.
template <class Family, class Cost>
const Family* cheapest(Plan& plan, Cost cost) {
  const Family* best = nullptr;
  double least = kUnsupported;
  for (const Family& kernel : kernels<Family>()) {
    const double own = is_candidate(kernel, plan) ? cost(kernel) : kUnsupported;
    if (own == kUnsupported) plan.note(kernel.name, false);
    if (own < kUnsupported && plan.forces(kernel.name)) return &kernel;
    if (own < least) best = &kernel, least = own;
  }
  return best;
}

// For a problem that some kernel must serve.
template <class Family>
const Family& found(const Family* kernel) {
  return kernel ? *kernel : throw std::logic_error("this build has no kernel for the problem");
}

}  // namespace gmg
