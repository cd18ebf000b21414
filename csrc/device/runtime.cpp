#include "device/runtime.h"

#include <map>

#include "core/check.h"

namespace gmg {
namespace {

constexpr int kCompiledCapability = 90;

Gpu describe(int device) {
  cudaDeviceProp properties;
  check_cuda(cudaGetDeviceProperties(&properties, device), "read the GPU's properties");
  if (properties.major * 10 + properties.minor != kCompiledCapability) {
    throw std::runtime_error(concat(
        "grouped_moe_gemm has kernels for compute capability 9.0 (H100, H200); cuda:", device,
        " is ", properties.name, ", of capability ", properties.major, ".", properties.minor));
  }
  return {properties.name, kCompiledCapability, properties.multiProcessorCount};
}

}  // namespace

void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(
      concat("grouped_moe_gemm could not ", action, ": ", cudaGetErrorString(status)));
}

const Gpu& activate_gpu(int device) {
  check_cuda(cudaSetDevice(device), "select the GPU");
  thread_local std::map<int, Gpu> known;
  auto found = known.find(device);
  if (found == known.end()) found = known.emplace(device, describe(device)).first;
  return found->second;
}

}  // namespace gmg
