// Fills memory with the sentinel where no router kernel comes first to do it.

#include "kernels/routing.h"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/device/sentinel.cuh"

namespace gmg {
namespace {

constexpr int kThreads = 256;

__global__ void fill_sentinels(const Sentinel sentinel) {
  launch_dependents();
  fill_sentinel(sentinel, blockIdx.x * kThreads + threadIdx.x, gridDim.x * kThreads);
}

}  // namespace

void add_sentinel(const Sentinel& sentinel, Plan& plan) {
  plan.add("fill_sentinels", fill_sentinels,
           {.blocks = ceil_div(sentinel.chunks, kThreads), .threads = kThreads}, sentinel);
}

}  // namespace gmg
