#include "common/support.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "common/check.h"

namespace gmg {
namespace {

constexpr int kOldest = 80, kHopper = 90;
constexpr const char* kReinstall = "pip install --force-reinstall --no-deps .";

std::string dotted(int capability) { return concat(capability / 10, ".", capability % 10); }

std::string release(int version) {
  return concat("CUDA ", version / 1000, ".", version % 1000 / 10);
}

bool has_hopper_kernels() { return std::ranges::count(built_architectures().native, kHopper); }

bool is_set(const char* variable) {
  const char* value = std::getenv(variable);
  return value && std::string_view(value) != "" && std::string_view(value) != "0";
}

}  // namespace

const Architectures& built_architectures() {
  static const Architectures built{
      {GMG_NATIVE_ARCHITECTURES}, {GMG_PTX_ARCHITECTURES}, toolkit_version()};
  return built;
}

std::atomic<bool> portable_forced = is_set("GMG_PORTABLE");

std::string driver_refusal(int driver, const Architectures& built) {
  if (driver == 0 || driver / 1000 >= built.toolkit / 1000) return "";
  return concat("grouped_moe_gemm was built with ", release(built.toolkit),
                ", but the NVIDIA driver supports only ", release(driver),
                ". Upgrade the driver (CUDA 13 needs 580 or later), or set CUDACXX to the nvcc of "
                "CUDA 12.8 or 12.9 and, in the source folder, run: ",
                kReinstall);
}

std::string refusal(const std::string& name, int capability, int driver,
                    const Architectures& built) {
  const std::string gpu = concat(name, ", of compute capability ", dotted(capability));
  if (capability < kOldest)
    return concat("grouped_moe_gemm needs a GPU of compute capability 8.0 or later; got ", gpu);
  if (std::string why = driver_refusal(driver, built); !why.empty()) return why;
  // Machine code serves later GPUs of its own generation, and PTX all later ones, but only under a
  // driver that is as new as the toolkit.
  const bool reads_ptx = driver == 0 || driver >= built.toolkit;
  const auto runs = [&](int of) { return of / 10 == capability / 10 && of <= capability; };
  const auto compiles = [&](int of) { return reads_ptx && of <= capability; };
  if (std::ranges::any_of(built.native, runs) || std::ranges::any_of(built.ptx, compiles))
    return "";
  std::string list;
  for (int of : built.native) list += concat(list.empty() ? "" : ", ", dotted(of));
  for (int of : built.ptx) list += concat(list.empty() ? "" : ", ", dotted(of), " PTX");
  if (!reads_ptx && !built.ptx.empty())
    list += concat(" (of ", release(built.toolkit), ", which a driver for ", release(driver),
                   " cannot compile)");
  return concat("grouped_moe_gemm was built for ", list, ", and has no kernels for ", gpu,
                ". In its source folder, run: TORCH_CUDA_ARCH_LIST=", dotted(capability), " ",
                kReinstall);
}

ServedGpu::ServedGpu(const std::string& name, int capability, int sms, int driver,
                     double memory_speed)
    : portable_{name, capability, sms}, own_(portable_) {
  if (const std::string why = refusal(name, capability, driver); !why.empty())
    throw std::runtime_error(why);
  own_.hopper = capability == kHopper && has_hopper_kernels();
  if (own_.hopper && memory_speed > 0) own_.memory_speed = memory_speed;
}

const GpuSpec& imagined_gpu() {
  thread_local GpuSpec gpu;
  if (described_gpu)
    return gpu = ServedGpu(described_gpu->name, described_gpu->capability, described_gpu->sms)
                     .current();
  return gpu = {"an H100", kHopper, 132, has_hopper_kernels() && !portable_forced.load()};
}

}  // namespace gmg
