// The extension module. Importing it registers the operators; its functions show the planner to
// tests and benchmarks, and are not public.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/op.h"
#include "core/expert_gemm.h"
#include "core/grouped_gemm.h"
#include "core/registry.h"
#include "core/token_layer.h"
#include "plan/nvfp4_tiles.h"
#include "plan/training.h"

namespace py = pybind11;
using namespace gmg;
using namespace py::literals;

PYBIND11_MODULE(_C, module) {
  define_ops();
  module.attr("LAYOUT_REFUSAL") = kLayoutRefusal;
  module.def("force_kernel", [](const std::string& name) { forced_kernel = name; });
  module.def("saving_workspace_bytes", saving_workspace_bytes);
  module.def("backward_workspace_bytes", backward_workspace_bytes);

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
  py::class_<TokenKernel>(module, "TokenKernel").def_readonly("name", &TokenKernel::name);
  py::class_<GemmKernel>(module, "GemmKernel")
      .def_readonly("name", &GemmKernel::name)
      .def_readonly("tokens", &GemmKernel::tokens)
      .def_readonly("weight_rows", &GemmKernel::weight_rows)
      .def_readonly("promotes", &GemmKernel::promotes)
      .def_property_readonly(
          "rows_first",
          [](const GemmKernel& kernel) { return kernel.teams == GemmTeams::kRowsFirst; })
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
  module.def("gemm_kernels", [] { return kernels<GemmKernel>(); });
  module.def("expert_kernels", [] { return kernels<ExpertKernel>(); });
  module.def("token_kernels", [] { return kernels<TokenKernel>(); });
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
