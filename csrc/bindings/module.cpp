// The extension module. Importing it registers the operators; its functions show the planner to
// tests and benchmarks, and are not public.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/op.h"
#include "common/registry.h"
#include "common/support.h"
#include "kernels/fused_gemm.h"
#include "kernels/single_kernel.h"
#include "kernels/skinny_gemm.h"
#include "ops/moe/training.h"
#include "ops/nvfp4_tiles/validate.h"

namespace py = pybind11;
using namespace gmg;
using namespace py::literals;

namespace {

template <class Kernel>
bool needs_hopper(const Kernel& kernel) {
  if constexpr (std::is_same_v<Kernel, SkinnyKernel>) {
    return kernel.persistent();
  } else if constexpr (std::is_same_v<Kernel, SingleKernel>) {
    return false;
  } else {
    return kernel.arch == Arch::kSm90;
  }
}

// `function` lists the family, less Hopper's kernels while the portable ones are forced.
template <class Kernel>
py::class_<Kernel> define_family(py::module_& module, const char* name, const char* function) {
  py::class_<Kernel> family(module, name);
  module.def(function, [] {
    std::vector<Kernel> listed = kernels<Kernel>();
    if (portable_forced) std::erase_if(listed, needs_hopper<Kernel>);
    return listed;
  });
  return family.def_readonly("name", &Kernel::name)
      .def_property_readonly("needs_hopper", needs_hopper<Kernel>);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  define_ops();
  module.attr("LAYOUT_REFUSAL") = kLayoutRefusal;
  module.def("force_kernel", [](const std::string& name) { forced_kernel = name; });
  module.def("force_portable", [](bool forced) { return portable_forced.exchange(forced); });
  module.def("portable_forced", [] { return portable_forced.load(); });
  module.def("runs_hopper_kernels", [](bool cuda, int index) {
    return gpu_of({cuda ? Device::kCuda : Device::kCpu, index}).hopper;
  });
  module.attr("NATIVE_ARCHITECTURES") = built_architectures().native;
  module.attr("PTX_ARCHITECTURES") = built_architectures().ptx;
  module.def("driver_version", driver_version);
  module.def(
      "refusal",
      [](const std::string& name, int capability, const std::vector<int>& native,
         const std::vector<int>& ptx, int driver,
         int toolkit) { return refusal(name, capability, driver, {native, ptx, toolkit}); },
      "name"_a, "capability"_a, "native"_a, "ptx"_a, "driver"_a = 0,
      "toolkit"_a = built_architectures().toolkit);
  module.def("describe_gpu", [](const std::string& name, int capability, int sms) {
    described_gpu = GpuSpec{name, capability, sms};
  });
  module.def("forget_described_gpu", [] { described_gpu.reset(); });
  module.def("saving_workspace_bytes", saving_workspace_bytes);
  module.def("backward_workspace_bytes", backward_workspace_bytes);

  define_family<TileKernel>(module, "TileKernel", "tile_kernels")
      .def_readonly("tokens", &TileKernel::tokens)
      .def_readonly("weight_rows", &TileKernel::weight_rows)
      .def_readonly("splits", &TileKernel::splits);
  define_family<SkinnyKernel>(module, "ExpertKernel", "expert_kernels")
      .def_readonly("tokens", &SkinnyKernel::tokens)
      .def_readonly("weight_rows", &SkinnyKernel::weight_rows)
      .def_property_readonly("persistent", &SkinnyKernel::persistent);
  define_family<RouterKernel>(module, "RouterKernel", "router_kernels");
  define_family<SingleKernel>(module, "TokenKernel", "token_kernels");
  define_family<FusedKernel>(module, "FusedKernel", "fused_kernels");
  define_family<GemmKernel>(module, "GemmKernel", "gemm_kernels")
      .def_readonly("tokens", &GemmKernel::tokens)
      .def_readonly("weight_rows", &GemmKernel::weight_rows)
      .def_readonly("promotes", &GemmKernel::promotes)
      .def_property_readonly(
          "rows_first",
          [](const GemmKernel& kernel) { return kernel.consumers == Consumers::kUnswapped; })
      .def_property_readonly("dtype", [](const GemmKernel& kernel) { return concat(kernel.dtype); })
      .def_property_readonly("source", [](const GemmKernel& kernel) {
        return source_name(kernel.source, kernel.format);
      });
  py::class_<Candidate>(module, "Candidate")
      .def_readonly("kernel", &Candidate::kernel)
      .def_readonly("microseconds", &Candidate::microseconds)
      .def_readonly("detail", &Candidate::detail);
  py::class_<Plan>(module, "Plan")
      .def_readonly("problem", &Plan::problem)
      .def_readonly("gpu", &Plan::gpu)
      .def_readonly("candidates", &Plan::candidates);
  module.def("last_plan", [] { return last_plan; });
  module.def(
      "select_tile_kernel",
      [](int tiles, int tile_rows, int n, int k, int experts, int sms) {
        TileProblem problem{};
        problem.tiles = tiles, problem.tile_rows = tile_rows;
        problem.n = n, problem.k = k, problem.experts = experts;
        GpuSpec gpu = imagined_gpu();
        gpu.sms = sms;
        return select_tile_kernel(problem, gpu);
      },
      "tiles"_a, "tile_rows"_a, "n"_a, "k"_a, "experts"_a, "sms"_a = 132);
}
