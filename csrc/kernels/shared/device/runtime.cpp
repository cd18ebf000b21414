#include "kernels/shared/device/runtime.h"

#include <cuda_runtime_api.h>

#include <map>

#include "common/check.h"
#include "common/support.h"

namespace gmg {
namespace {

// `action` completes "could not ...".
void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(
      concat("grouped_moe_gemm could not ", action, ": ", cudaGetErrorString(status)));
}

// Found at run time, so that the module needs no libcuda and loads on machines without a GPU.
void* driver_function(const char* name) {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr),
             "find a function of the CUDA driver");
  if (!function) throw std::runtime_error(concat("this CUDA driver has no ", name));
  return function;
}

struct Loaded {
  CUfunction function;
  int static_shared_bytes;
};

// Loads a kernel, once for each context, and `lifts` its limit on dynamic shared memory.
const Loaded& load(const void* kernel, bool lifts, const Stream& stream) {
  thread_local std::map<std::tuple<const void*, bool, uint64_t>, Loaded> done;
  if (const auto found = done.find({kernel, lifts, stream.context}); found != done.end())
    return found->second;
  int most = 0;
  CUfunction function;
  cudaFuncAttributes attributes;
  check_cuda(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, stream.device),
             "read the GPU's properties");
  check_cuda(cudaGetFuncBySymbol(&function, kernel), "load a kernel");
  check_cuda(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  if (lifts) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    most - attributes.sharedSizeBytes),
               "reserve shared memory");
  }
  return done[{kernel, lifts, stream.context}] = {function, int(attributes.sharedSizeBytes)};
}

}  // namespace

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
    int kilohertz = 0;
    check_cuda(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, device.index),
               "read the GPU's properties");
    constexpr double kOfH100 = 2619e3 * 5120;
    const ServedGpu gpu(p.name, 10 * p.major + p.minor, p.multiProcessorCount, driver,
                        kilohertz / kOfH100 * p.memoryBusWidth);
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

void run(const Plan& plan, const Stream& stream) {
  // The runtime's own launch takes a quarter of a microsecond more.
  static const auto launch =
      reinterpret_cast<decltype(&cuLaunchKernelEx)>(driver_function("cuLaunchKernelEx"));
  for (const auto& [name, kernel, grid, places] : plan.launches) {
    const auto [function, static_bytes] = load(kernel, grid.shared_bytes > 0, stream);
    // So that what other GPUs would refuse also fails where the portable kernels are forced.
    if (!plan.gpu.hopper &&
        (grid.shared_bytes + static_bytes > kPortableSharedBytes || grid.cluster > 1))
      throw std::logic_error(concat(name, " was planned with more than this GPU has"));
    CUlaunchAttribute attributes[2];
    const auto [x, y, z] = grid.blocks;
    CUlaunchConfig config{
        x,         y, z, unsigned(grid.threads), 1, 1, unsigned(grid.shared_bytes), stream.handle,
        attributes};
    if (grid.pdl) {
      attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      attributes[config.numAttrs++].value.programmaticStreamSerializationAllowed = 1;
    }
    if (grid.cluster > 1) {
      attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      attributes[config.numAttrs++].value.clusterDim = {1, unsigned(grid.cluster), 1};
    }
    void* arguments[Launch::kMaxArguments];
    for (int i = 0; i < Launch::kMaxArguments; ++i)
      arguments[i] = const_cast<char*>(&plan.bytes[places[i]]);
    // The runtime numbers its errors as the driver does.
    check_cuda(cudaError_t(launch(&config, function, arguments, nullptr)), "launch a kernel");
  }
}

CUtensorMap box_map(const Plan& plan, const ByteMatrices& source, int box_rows, int box_bytes,
                    bool swizzles_64) {
  if (plan.policy.dry) return {};
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      driver_function("cuTensorMapEncodeTiled"));
  const cuuint64_t sizes[] = {cuuint64_t(source.row_bytes), cuuint64_t(source.rows),
                              cuuint64_t(source.count)};
  const cuuint64_t strides[] = {cuuint64_t(source.row_stride), cuuint64_t(source.matrix_stride)};
  const cuuint32_t box[] = {cuuint32_t(box_bytes), cuuint32_t(box_rows), 1}, steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<void*>(source.data), sizes, strides,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             box_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B
             : swizzles_64    ? CU_TENSOR_MAP_SWIZZLE_64B
                              : CU_TENSOR_MAP_SWIZZLE_NONE,
             source.l2_promotion == 256   ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
             : source.l2_promotion == 128 ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B
                                          : CU_TENSOR_MAP_L2_PROMOTION_L2_64B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error(concat("grouped_moe_gemm could not describe a tensor to TMA: error ",
                                    static_cast<int>(status)));
  }
  return map;
}

}  // namespace gmg
