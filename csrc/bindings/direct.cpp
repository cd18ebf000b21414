// Calls a raw operator from Python without the dispatcher, which takes longer than a launch.
//
// A direct call takes the operator's arguments, of which several may come as one tuple, and returns
// the last that it writes. A layer's `workspace` and `out` may be None, and are then allocated, and
// all that follows them may be left out. It returns None,
// having done nothing, wherever the dispatcher would do more than run the CUDA kernel, and for
// whatever the operator would refuse. The caller then takes the dispatcher, so errors have one
// source.

#include <pybind11/pybind11.h>

#include "bindings/dlpack.h"
#include "bindings/op.h"

namespace py = pybind11;

namespace gmg {
namespace {

struct Direct {
  const Operator& op;
  py::list watchers;  // each returns true while something wants to see operators
  py::object torch = py::module_::import("torch"), tensor_type = torch.attr("Tensor"),
             parameter_type = torch.attr("nn").attr("Parameter"),
             is_neg = tensor_type.attr("is_neg"), bfloat16 = torch.attr("bfloat16"),
             float16 = torch.attr("float16");
  // Inductor's way to allocate on the current GPU, in half the time of torch.empty_like.
  py::object empty = torch.attr("_C").attr("_dynamo").attr("guards").attr("_empty_strided_cuda");
  const dlpack::Exchange* exchange =
      py::capsule(tensor_type.attr("__dlpack_c_exchange_api__")).get_pointer<dlpack::Exchange>();

  const size_t count = op.parameters.size(),
               last = op.parameters.rend() -
                      std::ranges::find(op.parameters.rbegin(), op.parameters.rend(), true,
                                        &Parameter::written) -
                      1;
  const bool is_layer = op.parameters[last - 1].is_workspace();

  static bool is_false(PyObject* result) {
    return py::reinterpret_steal<py::object>(result) && result == Py_False;
  }

  bool read(PyObject* object, Tensor& tensor) const {
    // DLPack's codes and bits of the dtypes that are usual.
    static constexpr std::tuple<int, int, DType> kDTypes[] = {
        {4, 16, DType::kBFloat16}, {2, 16, DType::kFloat16}, {2, 32, DType::kFloat32},
        {0, 32, DType::kInt32},    {0, 64, DType::kInt64},   {1, 8, DType::kUInt8},
        {10, 8, DType::kE4M3},     {14, 8, DType::kE8M0},    {17, 4, DType::kE2M1x2}};
    const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    dlpack::View view;
    if ((type != tensor_type.ptr() && type != parameter_type.ptr()) ||
        exchange->view(object, &view) != 0 || view.device_type != dlpack::kCuda)
      return false;
    tensor.data = static_cast<char*>(view.data) + view.byte_offset,
    tensor.device = {Device::kCuda, view.device_index};
    tensor.sizes = Shape(view.sizes, view.dim), tensor.strides = Shape(view.strides, view.dim);
    for (const auto& [code, bits, dtype] : kDTypes) {
      if (code != view.code || bits != view.bits) continue;
      // A float may be negated lazily, as a conjugate's imaginary part is. DLPack does not say.
      return tensor.dtype = dtype,
             (view.data || tensor.numel() == 0) &&
                 (code < 2 || bits < 16 || is_false(PyObject_CallOneArg(is_neg.ptr(), object)));
    }
    return false;
  }

  bool read(PyObject* object, const Parameter& parameter, Argument& argument) const {
    if (object == Py_None) return parameter.optional || parameter.is_workspace();
    argument.present = true;
    if (parameter.kind == Parameter::kTensor) return read(object, argument.tensor);
    if (parameter.kind == Parameter::kBool)
      return argument.bits = object == Py_True, PyBool_Check(object);
    if (parameter.kind == Parameter::kFloat)
      return PyFloat_CheckExact(object) &&
             (argument.bits = std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(object)), true);
    return PyLong_CheckExact(object) && (argument.bits = PyLong_AsLongLong(object)) != -1;
  }

  py::object new_like(const Tensor& like) const {
    py::tuple sizes(like.dim()), strides(like.dim());
    for (int64_t axis = like.dim(), stride = 1; axis-- > 0;
         stride *= std::max<int64_t>(like.size(axis), 1))
      sizes[axis] = like.size(axis), strides[axis] = stride;
    PyObject* given[] = {sizes.ptr(), strides.ptr(),
                         (like.dtype == DType::kFloat16 ? float16 : bfloat16).ptr()};
    return py::reinterpret_steal<py::object>(PyObject_Vectorcall(empty.ptr(), given, 3, nullptr));
  }

  py::object call(std::span<PyObject* const> given) const {
    if ((given.size() != count && !(is_layer && given.size() == last + 1)) || exchange->major != 1)
      return {};
    for (const py::handle watcher : watchers) {
      const auto answer = py::reinterpret_steal<py::object>(PyObject_CallNoArgs(watcher.ptr()));
      if (!answer || PyObject_IsTrue(answer.ptr())) return {};
    }
    Argument arguments[Call::kMaxArguments];
    for (size_t i = 0; i < given.size(); ++i) {
      if (i != last && !read(given[i], op.parameters[i], arguments[i])) return {};
    }
    const DeviceScope scope(arguments[0].tensor.device);
    auto result = py::reinterpret_borrow<py::object>(given[last]);
    // Only beside a contiguous input, so that no size is allocated before it has been checked.
    if (result.is_none() && is_layer && arguments[0].tensor.is_contiguous())
      result = new_like(arguments[0].tensor);
    if (!result || result.is_none() || !read(result.ptr(), op.parameters[last], arguments[last]))
      return {};
    try {
      const py::gil_scoped_release unlocked;  // a launch blocks while the stream's queue is full
      Call(op, {arguments, count}, false).run(scope, true);
    } catch (const BadArgument&) {
      return {};
    } catch (const std::bad_alloc&) {
      return {};
    }
    return result;
  }
};

PyObject* call_direct(PyObject* self, PyObject* const* arguments, Py_ssize_t count) try {
  PyObject* flat[Call::kMaxArguments];
  size_t size = 0;
  for (PyObject* const& given : std::span(arguments, count)) {
    const auto run = PyTuple_CheckExact(given) && Py_SIZE(given) > 1
                         ? std::span<PyObject* const>(&PyTuple_GET_ITEM(given, 0), Py_SIZE(given))
                         : std::span(&given, 1);
    if (size + run.size() > Call::kMaxArguments) Py_RETURN_NONE;
    size = std::ranges::copy(run, flat + size).out - flat;
  }
  py::object result = static_cast<Direct*>(PyCapsule_GetPointer(self, nullptr))->call({flat, size});
  if (result) return result.release().ptr();
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
    return nullptr;  // such as Ctrl-C
  PyErr_Clear();
  Py_RETURN_NONE;
} catch (const std::exception& error) {
  return PyErr_SetString(PyExc_RuntimeError, error.what()), nullptr;
}

}  // namespace

// pybind11's own handling of 29 arguments would take a microsecond. The function lives for good.
py::object direct(const std::string& name, py::list watchers) {
  static PyMethodDef method{"direct",
                            reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call_direct)),
                            METH_FASTCALL, nullptr};
  const py::capsule self(new Direct{operators.at(name), watchers});
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, self.ptr()));
}

}  // namespace gmg
