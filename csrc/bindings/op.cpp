#include "bindings/op.h"

#include <algorithm>
#include <bit>

#include "common/check.h"
#include "kernels/shared/device/runtime.h"

namespace gmg {
namespace {

constexpr const char* kNamespace = "grouped_moe_gemm";

void check_torch(int32_t status, const char* action) {
  if (status != 0) throw std::runtime_error(concat("grouped_moe_gemm could not ", action));
}

}  // namespace

Call::~Call() {
  for (int i = 0; i < tensors_; ++i) aoti_torch_delete_tensor_object(held_[i].handle);
}

void Call::read(uint64_t boxed, Tensor& value) {
  auto* handle = reinterpret_cast<AtenTensorOpaque*>(boxed);
  value.name = names_[position_].c_str();
  Held& held = held_[tensors_++] = {handle, value.name, std::nullopt};
  bool defined = false;
  aoti_torch_is_defined(handle, &defined);
  if (!defined) return;
  int64_t dim = 0, *sizes = nullptr, *strides = nullptr;
  int32_t dtype = 0;
  check_torch(aoti_torch_get_data_ptr(handle, &value.data) | aoti_torch_get_dim(handle, &dim) |
                  aoti_torch_get_sizes(handle, &sizes) | aoti_torch_get_strides(handle, &strides) |
                  aoti_torch_get_dtype(handle, &dtype) |
                  aoti_torch_get_device_type(handle, &value.device.type) |
                  aoti_torch_get_device_index(handle, &value.device.index),
              "read a tensor argument");
  value.dtype = static_cast<DType>(dtype);
  value.sizes = Shape(sizes, dim);
  value.strides = Shape(strides, dim);
  held.device = value.device;
}

void Call::read(uint64_t boxed, int64_t& value) { value = static_cast<int64_t>(boxed); }
void Call::read(uint64_t boxed, double& value) { value = std::bit_cast<double>(boxed); }
void Call::read(uint64_t boxed, bool& value) { value = (boxed & 0xFF) != 0; }

Device Call::device() const {
  const Held& first = held_[0];
  for (const Held& held : std::span(held_, tensors_)) {
    require(held.device.has_value(), held.name, "must be a tensor; got None");
    require(held.device == first.device, held.name, "must be on the device of ", first.name, ", ",
            *first.device, "; got ", *held.device);
  }
  return *first.device;
}

OnDevice::OnDevice(int device) : device_(device), guard_(nullptr, aoti_torch_delete_device_guard) {
  DeviceGuardOpaque* guard = nullptr;
  check_torch(aoti_torch_create_device_guard(device, &guard), "select the GPU");
  guard_.reset(guard);
}

Stream OnDevice::stream() const {
  void* handle = nullptr;
  check_torch(
      !aoti_torch_get_current_cuda_stream || aoti_torch_get_current_cuda_stream(device_, &handle),
      "find PyTorch's current CUDA stream");
  return {gpu_of({Device::kCuda, device_}), device_, current_context(device_),
          static_cast<CUstream_st*>(handle)};
}

namespace detail {

// In "Type name=default, ..." each name is the last word before any default.
std::vector<std::string> argument_names(const std::string& arguments) {
  std::vector<std::string> names;
  std::istringstream list(arguments);
  for (std::string argument; std::getline(list, argument, ',');) {
    argument = argument.substr(0, argument.find('='));
    names.push_back(argument.substr(argument.rfind(' ') + 1));
  }
  return names;
}

// The library handles are never deleted: that would remove the operators again.
void define(const std::string& name, const std::string& arguments, const char* key, Boxed kernel) {
  TorchLibraryOpaque *definitions = nullptr, *kernels = nullptr;
  const std::string schema = concat(name, "(", arguments, ") -> ()");
  check_torch(aoti_torch_library_init_fragment(kNamespace, __FILE__, __LINE__, &definitions) ||
                  aoti_torch_library_def(definitions, schema.c_str()) ||
                  aoti_torch_library_init_impl(kNamespace, key, __FILE__, __LINE__, &kernels) ||
                  torch_library_impl(kernels, name.c_str(), kernel, kTorchAbiVersion),
              "register its operators; is another copy of the package already imported?");
}

}  // namespace detail
}  // namespace gmg
