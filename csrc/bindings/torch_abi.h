// The part of PyTorch's stable C ABI that we call, as of version 2.11.
//
// Declaring it here keeps torch out of the build, and lets one binary serve every later version.
// A test compiles this header together with the installed torch's own.
#pragma once

#include <cstdint>

struct AtenTensorOpaque;
struct TorchLibraryOpaque;
struct DeviceGuardOpaque;

namespace gmg {
inline constexpr uint64_t kTorchAbiVersion = uint64_t{2} << 56 | uint64_t{11} << 48;
}

// Each returns zero on success.
#pragma GCC visibility push(default)
extern "C" {
int32_t aoti_torch_library_init_fragment(const char* name_space, const char* file, uint32_t line,
                                         TorchLibraryOpaque** library);
int32_t aoti_torch_library_init_impl(const char* name_space, const char* dispatch_key,
                                     const char* file, uint32_t line, TorchLibraryOpaque** library);
int32_t aoti_torch_library_def(TorchLibraryOpaque* library, const char* schema);
int32_t torch_library_impl(TorchLibraryOpaque* library, const char* name,
                           void (*boxed)(uint64_t* stack, uint64_t inputs, uint64_t outputs),
                           uint64_t abi_version);

int32_t aoti_torch_delete_tensor_object(AtenTensorOpaque* tensor);
int32_t aoti_torch_get_data_ptr(AtenTensorOpaque* tensor, void** data);
int32_t aoti_torch_get_dim(AtenTensorOpaque* tensor, int64_t* dim);
int32_t aoti_torch_get_sizes(AtenTensorOpaque* tensor, int64_t** sizes);
int32_t aoti_torch_get_strides(AtenTensorOpaque* tensor, int64_t** strides);
int32_t aoti_torch_get_dtype(AtenTensorOpaque* tensor, int32_t* dtype);
int32_t aoti_torch_get_device_type(AtenTensorOpaque* tensor, int32_t* type);
int32_t aoti_torch_get_device_index(AtenTensorOpaque* tensor, int32_t* index);
int32_t aoti_torch_is_defined(AtenTensorOpaque* tensor, bool* defined);

int32_t aoti_torch_create_device_guard(int32_t device, DeviceGuardOpaque** guard);
int32_t aoti_torch_delete_device_guard(DeviceGuardOpaque* guard);
// These are null beside a CPU-only torch.
__attribute__((weak)) int32_t aoti_torch_get_current_cuda_stream(int32_t device, void** stream);
__attribute__((weak)) int32_t aoti_torch_cuda_caching_allocator_raw_alloc(uint64_t bytes,
                                                                          void** data);
__attribute__((weak)) int32_t aoti_torch_cuda_caching_allocator_raw_delete(void* data);
}
#pragma GCC visibility pop
