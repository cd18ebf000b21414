#include "kernels/shared/device/runtime.h"

#include <cuda.h>

#include <map>

#include "common/check.h"
#include "common/support.h"

namespace gmg {

void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(
      concat("grouped_moe_gemm could not ", action, ": ", cudaGetErrorString(status)));
}

void* driver_function(const char* name) {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr),
             "find a function of the CUDA driver");
  if (!function) throw std::runtime_error(concat("this CUDA driver has no ", name));
  return function;
}

int driver_version() {
  int version = 0;
  check_cuda(cudaDriverGetVersion(&version), "read the CUDA driver's version");
  return version;
}

int toolkit_version() { return CUDART_VERSION; }

const GpuSpec& gpu_of(Device device) {
  if (device.type != Device::kCuda) return imagined_gpu();
  thread_local std::map<int, ServedGpu> known;
  auto found = known.find(device.index);
  if (found == known.end()) {
    // With too old a driver, the runtime cannot even describe the GPU.
    const int driver = driver_version();
    if (const std::string why = driver_refusal(driver); !why.empty()) throw std::runtime_error(why);
    cudaDeviceProp p;
    check_cuda(cudaGetDeviceProperties(&p, device.index), "read the GPU's properties");
    const ServedGpu gpu(p.name, 10 * p.major + p.minor, p.multiProcessorCount, driver);
    found = known.emplace(device.index, gpu).first;
  }
  return found->second.current();
}

uint64_t current_context(int device) {
  static const auto id_of = reinterpret_cast<decltype(&cuCtxGetId)>(driver_function("cuCtxGetId"));
  static const auto get_current =
      reinterpret_cast<decltype(&cuCtxGetCurrent)>(driver_function("cuCtxGetCurrent"));
  CUcontext context = nullptr;
  // cudaSetDevice would replace any other context with the primary one.
  if (get_current(&context) != CUDA_SUCCESS || !context) {
    check_cuda(cudaSetDevice(device), "select the GPU");
    get_current(&context);
  }
  unsigned long long id = 0;
  if (id_of(context, &id) != CUDA_SUCCESS)
    throw std::runtime_error("grouped_moe_gemm could not identify the current CUDA context");
  return id;
}

}  // namespace gmg
