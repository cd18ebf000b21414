// Makes memory blank where no router kernel comes first to do it.

#include "core/routing.h"
#include "device/blank.cuh"
#include "device/launch.cuh"

namespace gmg {
namespace {

constexpr int kThreads = 256;

__global__ void blank_memory(const Blank blank) {
  allow_next_kernel();
  make_blank(blank, blockIdx.x * kThreads + threadIdx.x, gridDim.x * kThreads);
}

}  // namespace

void launch_blanking(const Blank& blank, const Stream& stream) {
  launch<blank_memory>(stream, {.blocks = ceil_div(blank.chunks, kThreads), .threads = kThreads},
                       blank);
}

}  // namespace gmg
