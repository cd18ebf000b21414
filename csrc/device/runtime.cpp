#include "device/runtime.h"

#include <map>

#include "core/check.h"
#include "plan/support.h"

namespace gmg {

void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(
      concat("grouped_moe_gemm could not ", action, ": ", cudaGetErrorString(status)));
}

const Gpu& gpu_of(Device device) {
  if (device.type != Device::kCuda) return imagined_gpu();
  thread_local std::map<int, ServedGpu> known;
  auto found = known.find(device.index);
  if (found == known.end()) {
    cudaDeviceProp p;
    check_cuda(cudaGetDeviceProperties(&p, device.index), "read the GPU's properties");
    found =
        known
            .emplace(device.index, ServedGpu(p.name, 10 * p.major + p.minor, p.multiProcessorCount))
            .first;
  }
  return found->second.current();
}

const Gpu& activate_gpu(int device) {
  check_cuda(cudaSetDevice(device), "select the GPU");
  return gpu_of({Device::kCuda, device});
}

}  // namespace gmg
