// The extension module. Importing it registers the operators; its functions show the planner to
// tests and benchmarks, and are not public.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/op.h"
#include "core/expert_gemm.h"
#include "core/registry.h"
#include "plan/nvfp4_tiles.h"

namespace py = pybind11;
using namespace gmg;
using namespace py::literals;

PYBIND11_MODULE(_C, module) {
  define_ops();
  module.attr("LAYOUT_REFUSAL") = kLayoutRefusal;
  module.def("force_kernel", [](const std::string& name) { forced_kernel = name; });

  py::class_<TileKernel>(module, "TileKernel")
      .def_readonly("name", &TileKernel::name)
      .def_readonly("tokens", &TileKernel::tokens)
      .def_readonly("weight_rows", &TileKernel::weight_rows)
      .def_readonly("splits", &TileKernel::splits);
  py::class_<ExpertKernel>(module, "ExpertKernel")
      .def_readonly("name", &ExpertKernel::name)
      .def_readonly("tokens", &ExpertKernel::tokens)
      .def_readonly("weight_rows", &ExpertKernel::weight_rows)
      .def_readonly("persistent", &ExpertKernel::persistent);
  py::class_<RouterKernel>(module, "RouterKernel").def_readonly("name", &RouterKernel::name);
  module.def("expert_kernels", [] { return kernels<ExpertKernel>(); });
  module.def("router_kernels", [] { return kernels<RouterKernel>(); });
  module.def("tile_kernels", [] { return kernels<TileKernel>(); });
  module.def(
      "select_tile_kernel",
      [](int tiles, int tile_rows, int n, int k, int experts, int sms) {
        TileProblem problem{};
        problem.tiles = tiles, problem.tile_rows = tile_rows;
        problem.n = n, problem.k = k, problem.experts = experts;
        return select_tile_kernel(problem, {"described", 90, sms});
      },
      "tiles"_a, "tile_rows"_a, "n"_a, "k"_a, "experts"_a, "sms"_a = 132);
}
