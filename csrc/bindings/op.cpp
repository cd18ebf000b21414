#include "bindings/op.h"

#include <memory>

namespace gmg {
namespace {

constexpr const char* kNamespace = "grouped_moe_gemm";

struct Release {
  void operator()(AtenTensorOpaque* handle) const { aoti_torch_delete_tensor_object(handle); }
};

// Returns whether the handle has a tensor, and is not None.
bool read(AtenTensorOpaque* handle, Tensor& tensor) {
  bool defined = false;
  aoti_torch_is_defined(handle, &defined);
  if (!defined) return false;
  int64_t dim = 0, *sizes = nullptr, *strides = nullptr;
  int32_t dtype = 0;
  check_torch(aoti_torch_get_data_ptr(handle, &tensor.data) | aoti_torch_get_dim(handle, &dim) |
                  aoti_torch_get_sizes(handle, &sizes) | aoti_torch_get_strides(handle, &strides) |
                  aoti_torch_get_dtype(handle, &dtype) |
                  aoti_torch_get_device_type(handle, &tensor.device.type) |
                  aoti_torch_get_device_index(handle, &tensor.device.index),
              "read a tensor argument");
  tensor.dtype = static_cast<DType>(dtype), tensor.sizes = Shape(sizes, dim),
  tensor.strides = Shape(strides, dim);
  return true;
}

}  // namespace

// A boxed function owns what is on its stack, so this takes all of that before anything can throw.
void call_boxed(const Operator& op, uint64_t* stack, Mode mode) {
  const size_t count = op.parameters.size();
  Argument arguments[Call::kMaxArguments];
  std::unique_ptr<AtenTensorOpaque, Release> handles[Call::kMaxArguments];
  for (size_t i = 0; i < count; ++i) {
    const Parameter& parameter = op.parameters[i];
    const std::unique_ptr<uint64_t> inner(parameter.optional ? reinterpret_cast<uint64_t*>(stack[i])
                                                             : nullptr);
    const uint64_t bits = inner ? *inner : stack[i];
    if (parameter.kind == Parameter::kTensor) {
      handles[i].reset(reinterpret_cast<AtenTensorOpaque*>(bits));
    } else {
      arguments[i].present = inner || !parameter.optional;
      arguments[i].bits = parameter.kind == Parameter::kBool ? bits & 0xFF : bits;
    }
  }
  for (size_t i = 0; i < count; ++i) {
    if (handles[i]) arguments[i].present = read(handles[i].get(), arguments[i].tensor);
  }
  Call call(op, {arguments, count}, mode < Mode::kPlan);
  if (mode == Mode::kValidate) return call.validate_only();
  mode == Mode::kRun ? call.run(DeviceScope(arguments[0].tensor.device), settings.wrapped)
                     : call.plan_only(mode == Mode::kPlan);
}

// The library handles are never deleted: that would remove the operators again.
void define(const std::string& name, const std::string& arguments,
            const std::array<Boxed, 4>& kernels) {
  std::istringstream list(arguments);
  for (std::string type, rest; list >> type >> rest;) {  // such as "Tensor(a!)?" and "out=None,"
    const auto kind = type[0] == 'T'   ? Parameter::kTensor
                      : type[0] == 'i' ? Parameter::kInt
                      : type[0] == 'f' ? Parameter::kFloat
                                       : Parameter::kBool;
    operators[name].parameters.push_back({rest.substr(0, rest.find_first_of("=,")), kind,
                                          type.ends_with('?'), type.find('!') != type.npos});
  }
  if (operators[name].parameters.size() > Call::kMaxArguments)
    throw std::logic_error(name + " has too many arguments");
  const char *prefixes[] = {"", "_check_", "_plan_", "_validate_"},
             *keys[] = {"CUDA", "CPU", "CompositeExplicitAutograd", "CompositeExplicitAutograd"};
  for (int i = 0; i < 4; ++i) {
    TorchLibraryOpaque *definitions = nullptr, *library = nullptr;
    const std::string own = prefixes[i] + name, schema = concat(own, "(", arguments, ") -> ()");
    check_torch(
        aoti_torch_library_init_fragment(kNamespace, __FILE__, __LINE__, &definitions) ||
            aoti_torch_library_def(definitions, schema.c_str()) ||
            aoti_torch_library_init_impl(kNamespace, keys[i], __FILE__, __LINE__, &library) ||
            torch_library_impl(library, own.c_str(), kernels[i], kTorchAbiVersion),
        "register its operators; is another copy of the package already imported?");
  }
}

}  // namespace gmg
