// The extension module. Importing it registers the operators; its functions are not public.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/op.h"
#include "common/support.h"
#include "kernels/nvfp4_tiles.h"
#include "kernels/single_kernel.h"
#include "ops/moe/moe.h"

namespace py = pybind11;
using namespace py::literals;

namespace gmg {

py::object direct(const std::string& name, py::list watchers);

namespace {

// `function` lists the family, less Hopper's kernels while the portable ones are forced.
template <class Family>
auto define_family(py::module_& module, const char* name, const char* function) {
  module.def(function, [] {
    std::vector<Family> listed = kernels<Family>();
    std::erase_if(listed, [](const Kernel& k) { return portable_forced && k.arch == Arch::kSm90; });
    return listed;
  });
  return py::class_<Family, Kernel>(module, name);
}

// For each `_plan_` operator that `calls` calls: (problem, GPU, candidates, launches).
py::list explain(const py::function& calls) {
  std::vector<Plan> plans;
  const std::shared_ptr<void> scope(settings.explained = &plans,
                                    [](void*) { settings.explained = nullptr; });
  calls();
  py::list all;
  for (const Plan& plan : plans) {
    py::list candidates, launches;
    for (const auto& [kernel, time, detail] : plan.candidates)
      candidates.append(py::make_tuple(kernel, time, detail));
    for (const auto& [name, function, g, arguments] : plan.launches) {
      launches.append(py::make_tuple(name, py::make_tuple(g.blocks.x, g.blocks.y, g.blocks.z),
                                     g.threads, g.shared_bytes, g.cluster, g.pdl));
    }
    all.append(py::make_tuple(plan.problem, plan.gpu.name, candidates, launches));
  }
  return all;
}

}  // namespace
}  // namespace gmg

using namespace gmg;

PYBIND11_MODULE(_C, module) {
  define_ops();
  module.attr("LAYOUT_REFUSAL") = kLayoutRefusal;
  module.attr("PATHS") = py::make_tuple(kDecode, kPrefill, kStriped, kSplitK, kGatheredRows,
                                        kCopiedRows, kUnfused, kExpanded);
  module.def("direct", direct);
  module.def("explain", explain);
  module.def("set_wrapped", [](bool wrapped) { settings.wrapped = wrapped; });
  // Returns whether the one before ran.
  module.def("force_kernel", [](const std::string& name) {
    return settings.forced = name, std::exchange(settings.forced_ran, false);
  });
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
  module.def("backward_workspace_bytes",
             [](int64_t slots, int64_t hidden, int64_t intermediate, int64_t w13_rows,
                int64_t experts, int64_t ranks, bool fp8, bool quantized, bool expands) {
               return backward_workspace_bytes({slots, hidden, intermediate, w13_rows, experts,
                                                ranks, fp8, quantized, expands});
             });

  py::class_<Kernel>(module, "Kernel")
      .def_readonly("name", &Kernel::name)
      .def_readonly("tokens", &Kernel::tokens)
      .def_readonly("weight_rows", &Kernel::weight_rows)
      .def_property_readonly("needs_hopper", [](const Kernel& k) { return k.arch == Arch::kSm90; });
  define_family<TileKernel>(module, "TileKernel", "tile_kernels")
      .def_readonly("splits", &TileKernel::splits);
  define_family<SkinnyKernel>(module, "SkinnyKernel", "skinny_kernels");
  define_family<RouterKernel>(module, "RouterKernel", "router_kernels")
      .def_readonly("fp32_weight", &RouterKernel::fp32_weight);
  define_family<SingleKernel>(module, "SingleKernel", "single_kernels");
  define_family<GemmKernel>(module, "GemmKernel", "gemm_kernels")
      .def_readonly("promotes", &GemmKernel::promotes)
      .def_property_readonly("fuses", &GemmKernel::fuses)
      .def_property_readonly("takes_strips",
                             [](const GemmKernel& k) { return k.producer == Producer::kStrips; })
      .def_property_readonly("splits_k",
                             [](const GemmKernel& k) { return k.producer == Producer::kSplit; })
      .def_property_readonly("serves_backward_only",
                             [](const GemmKernel& k) {
                               return k.producer == Producer::kTransposed ||
                                      k.producer == Producer::kRuns;
                             })
      .def_property_readonly("dequantizes", &GemmKernel::dequantizes)
      .def_property_readonly(
          "unswapped", [](const GemmKernel& k) { return k.consumers == Consumers::kUnswapped; })
      .def_property_readonly("dtype", [](const GemmKernel& k) { return concat(k.dtype); })
      .def_property_readonly("format",
                             [](const GemmKernel& k) { return kernel_name(k.spec.name); });
}
