// All the launches of one call, with their arguments.
//
// Planners only append to a plan, so a call that is refused has launched nothing. Running a plan
// decides nothing, and `explain` prints one without a GPU.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "common/gpu_spec.h"

namespace gmg {

struct Policy {
  std::string forced;     // for tests and benchmarks: a kernel or path to take wherever it can run
  bool dry = false;       // the plan will not run, so it needs no driver
  bool explains = false;  // it is to be described
  bool wrapped = false;   // the caller is a wrapper, which copies a view that is refused
};

struct Blocks {
  unsigned x, y, z;
  Blocks(int64_t x, int64_t y = 1, int64_t z = 1) : x(x), y(y), z(z) {}
};

struct Grid {
  Blocks blocks;
  int threads, shared_bytes = 0;
  int cluster = 1;   // blocks along y
  bool pdl = false;  // see kernels/shared/device/pdl.cuh
};

struct Launch {
  static constexpr int kMaxArguments = 4;
  const char* name;
  const void* function;
  Grid grid;
  size_t arguments[kMaxArguments];  // places in the plan's bytes
};

// A kernel that could run a GEMM.
struct Candidate {
  std::string kernel;
  double microseconds;
  std::string detail;
};

struct Plan {
  const GpuSpec& gpu;
  Policy policy;
  std::function<void*(int64_t bytes)> workspace;  // for a layer that was given none

  std::vector<Launch> launches;
  std::vector<char> bytes;
  bool forced_ran = false, forced_refused = false;
  // Where the policy explains. Candidates are best first.
  std::string problem;
  std::vector<Candidate> candidates;

  bool forces(std::string_view name) const { return policy.forced == name; }
  // Records whether the kernel or path of this name is taken or cannot be, and returns `taken`.
  bool note(std::string_view name, bool taken) {
    if (forces(name)) (taken ? forced_ran : forced_refused) = true;
    return taken;
  }

  template <class... Parameters>
  void add(const char* name, void (*kernel)(Parameters...), const Grid& grid,
           const std::type_identity_t<Parameters>&... arguments) {
    launches.push_back({name, reinterpret_cast<const void*>(kernel), grid, {keep(arguments)...}});
    launches.back().grid.pdl &= gpu.hopper;
    note(name, true);
  }

 private:
  template <class T>
  size_t keep(const T& argument) {
    const auto* first = reinterpret_cast<const char*>(&argument);
    bytes.insert(bytes.end(), first, first + sizeof(T));
    return bytes.size() - sizeof(T);
  }
};

}  // namespace gmg
