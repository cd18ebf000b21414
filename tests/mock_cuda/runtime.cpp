// A CUDA runtime that runs nothing. It refuses the launches and TMA descriptors that a GPU would,
// and records the rest.
//
// It lacks the functions that allocate, copy or wait, so an extension that used one would not load.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#define EXPORTED __attribute__((visibility("default")))

namespace {

constexpr int kDefaultSharedBytes = 48 << 10;

struct Device {
  int capability, sms, shared_bytes;
  std::map<const void*, int> dynamic_bytes;  // of the kernels whose limit was lifted
};

struct Runtime {
  std::map<const void*, std::string> kernels;
  std::map<std::string, int> static_bytes;
  std::vector<Device> devices;
  int current = 0;
  std::ostringstream trace;
  std::string error;

  int static_bytes_of(const void* kernel) { return static_bytes[kernels.at(kernel)]; }
};

// Kernels register before this file's globals are constructed.
Runtime& runtime() {
  static Runtime state;
  return state;
}

cudaError_t refuse(const void* kernel, const std::string& reason) {
  runtime().error = reason + " in " + runtime().kernels.at(kernel);
  return cudaErrorInvalidValue;
}

bool within(uint64_t value, uint64_t most) { return value >= 1 && value <= most; }

// The conditions are those that cuda.h lists, for bytes that are not interleaved.
CUresult encode(CUtensorMap*, CUtensorMapDataType, cuuint32_t rank, void* data,
                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill) {
  // The address is that within the tensor's storage; see torch.cpp.
  runtime().trace << "tma " << reinterpret_cast<uintptr_t>(data) % (1ull << 50) << " " << swizzle
                  << " " << promotion;
  bool valid = runtime().devices[runtime().current].capability >= 90 && data &&
               reinterpret_cast<uintptr_t>(data) % 16 == 0 && box[0] % 16 == 0 &&
               (swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || box[0] <= 16u << swizzle);
  for (cuuint32_t axis = 0; axis < rank; ++axis) {
    valid &= within(sizes[axis], 1ull << 32) && within(box[axis], 256);
    if (axis > 0) valid &= strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ull << 40;
    runtime().trace << " " << sizes[axis] << "," << (axis ? strides[axis - 1] : 1) << ","
                    << box[axis];
  }
  runtime().trace << "\n";
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

cudaError_t launch_kernel(const CUlaunchConfig* config, CUfunction kernel, void**, void**) {
  const Device& device = runtime().devices[runtime().current];
  const dim3 grid{config->gridDimX, config->gridDimY, config->gridDimZ};
  const unsigned threads = config->blockDimX * config->blockDimY * config->blockDimZ;
  std::ostringstream launch;
  launch << grid.x << "," << grid.y << "," << grid.z << " " << threads << " "
         << config->sharedMemBytes;

  const auto lifted = device.dynamic_bytes.find(kernel);
  const size_t most_bytes = lifted != device.dynamic_bytes.end()
                                ? lifted->second
                                : kDefaultSharedBytes - runtime().static_bytes_of(kernel);
  if (!within(grid.x, INT32_MAX) || !within(grid.y, 65535) || !within(grid.z, 65535) ||
      !within(threads, 1024) || config->sharedMemBytes > most_bytes)
    return refuse(kernel, "blocks, threads and shared memory of " + launch.str());
  if (device.capability < 90 && config->numAttrs > 0)
    return refuse(kernel, "a cluster or PDL before Hopper");
  unsigned blocks_in_cluster = 1;
  bool pdl = false;
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    pdl |= config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    if (config->attrs[i].id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) continue;
    const auto cluster = config->attrs[i].value.clusterDim;
    blocks_in_cluster = cluster.x * cluster.y * cluster.z;
    if (!within(blocks_in_cluster, std::min(8, device.sms)) || grid.x % cluster.x ||
        grid.y % cluster.y || grid.z % cluster.z)
      return refuse(kernel, "a cluster that does not suit " + launch.str());
  }
  runtime().trace << "launch " << runtime().kernels.at(kernel) << " " << launch.str() << " "
                  << blocks_in_cluster << " " << pdl << "\n";
  return cudaSuccess;
}

// Each call finds none, as on a new thread, and so selects its GPU.
CUresult get_context(CUcontext* context) { return *context = nullptr, CUDA_SUCCESS; }
CUresult get_context_id(CUcontext, unsigned long long* id) {
  return *id = runtime().current, CUDA_SUCCESS;
}

}  // namespace

extern "C" {

// What tests call.

// The last one that was added holds every tensor.
EXPORTED void mock_add_gpu(int capability, int sms, int shared_bytes) {
  runtime().devices.push_back({capability, sms, shared_bytes, {}});
}

EXPORTED int mock_last_gpu() { return runtime().devices.size() - 1; }

EXPORTED void mock_set_static_bytes(const char* kernel, int bytes) {
  runtime().static_bytes[kernel] = bytes;
}

// A line for each.
EXPORTED const char* mock_kernels() {
  static std::string names;
  names.clear();
  for (const auto& [_, name] : runtime().kernels) names += name + "\n";
  return names.c_str();
}

// A line for each TMA descriptor and each launch since the last call.
EXPORTED const char* mock_take_trace() {
  static std::string taken;
  taken = std::exchange(runtime().trace, {}).str();
  return taken.c_str();
}

// What nvcc's own code calls.

void** __cudaRegisterFatBinary(void*) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int) {}
char __cudaInitModule(void**) { return 0; }

void __cudaRegisterFunction(void**, const char* function, char*, const char* name, int, uint3*,
                            uint3*, dim3*, dim3*, int*) {
  runtime().kernels[function] = name;
}

// These serve <<<...>>>, which the extension does not use.
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void*) { std::abort(); }
cudaError_t __cudaGetKernel(cudaKernel_t*, const void*) { std::abort(); }
cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void**, size_t, cudaStream_t) {
  std::abort();
}

// What the extension calls.

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return runtime().error.c_str(); }
cudaError_t cudaSetDevice(int device) { return runtime().current = device, cudaSuccess; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
  const Device& device = runtime().devices.at(index);
  *properties = {};
  std::strcpy(properties->name, "a mock GPU");
  properties->major = device.capability / 10, properties->minor = device.capability % 10;
  properties->multiProcessorCount = device.sms, properties->memoryBusWidth = 5120;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int index) {
  if (attribute == cudaDevAttrMemoryClockRate) return *value = 2619000, cudaSuccess;  // an H100's
  if (attribute != cudaDevAttrMaxSharedMemoryPerBlockOptin) std::abort();
  return *value = runtime().devices.at(index).shared_bytes, cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  *attributes = {};
  attributes->sharedSizeBytes = runtime().static_bytes_of(kernel);
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int bytes) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) std::abort();
  Device& device = runtime().devices[runtime().current];
  if (bytes + runtime().static_bytes_of(kernel) > device.shared_bytes)
    return refuse(kernel, "too high a limit on shared memory");
  return device.dynamic_bytes[kernel] = bytes, cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  const std::map<std::string, void*> functions{
      {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(encode)},
      {"cuLaunchKernelEx", reinterpret_cast<void*>(launch_kernel)},
      {"cuCtxGetCurrent", reinterpret_cast<void*>(get_context)},
      {"cuCtxGetId", reinterpret_cast<void*>(get_context_id)}};
  return *function = functions.at(name), cudaSuccess;
}

cudaError_t cudaGetFuncBySymbol(cudaFunction_t* function, const void* kernel) {
  return *function = static_cast<cudaFunction_t>(const_cast<void*>(kernel)), cudaSuccess;
}

}  // extern "C"
