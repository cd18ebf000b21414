// Makes meta tensors pass for CUDA tensors. The linker sends the extension's calls of torch here.

#include <string_view>

#include "bindings/torch_abi.h"
#include "common/tensor.h"

extern "C" {

int mock_last_gpu();
decltype(aoti_torch_library_init_impl) __real_aoti_torch_library_init_impl;
decltype(aoti_torch_get_data_ptr) __real_aoti_torch_get_data_ptr;

int32_t __wrap_aoti_torch_library_init_impl(const char* name_space, const char* key,
                                            const char* file, uint32_t line,
                                            TorchLibraryOpaque** library) {
  return __real_aoti_torch_library_init_impl(
      name_space, std::string_view(key) == "CUDA" ? "Meta" : key, file, line, library);
}

// A meta tensor's address is its offset in its storage. No two arguments of a call get one storage.
int32_t __wrap_aoti_torch_get_data_ptr(AtenTensorOpaque* tensor, void** data) {
  static uintptr_t storages = 0;
  const int32_t status = __real_aoti_torch_get_data_ptr(tensor, data);
  *data =
      reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(*data) + ((storages++ % 64 + 1) << 50));
  return status;
}

int32_t __wrap_aoti_torch_get_device_type(AtenTensorOpaque*, int32_t* type) {
  return *type = gmg::Device::kCuda, 0;
}

int32_t __wrap_aoti_torch_get_device_index(AtenTensorOpaque*, int32_t* index) {
  return *index = mock_last_gpu(), 0;
}

int32_t __wrap_aoti_torch_create_device_guard(int32_t, DeviceGuardOpaque** guard) {
  return *guard = nullptr, 0;
}

int32_t __wrap_aoti_torch_get_current_cuda_stream(int32_t, void** stream) {
  return *stream = nullptr, 0;
}

}  // extern "C"
