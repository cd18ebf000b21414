// Fills memory with the sentinel where no router kernel comes first to do it.

#include "kernels/routing.h"
#include "kernels/shared/device/launch.cuh"
#include "kernels/shared/device/sentinel.cuh"

namespace gmg {
namespace {

constexpr int kThreads = 256;

__global__ void fill_sentinels(const Sentinel sentinel) {
  launch_dependents();
  fill_sentinel(sentinel, blockIdx.x * kThreads + threadIdx.x, gridDim.x * kThreads);
}

}  // namespace

void launch_sentinel(const Sentinel& sentinel, const Stream& stream) {
  launch<fill_sentinels>(
      stream, {.blocks = ceil_div(sentinel.chunks, kThreads), .threads = kThreads}, sentinel);
}

}  // namespace gmg
