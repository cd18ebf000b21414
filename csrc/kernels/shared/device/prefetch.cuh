// Brings a later kernel's first weights into L2 while memory would otherwise be idle.
#pragma once

#include "common/array.h"

namespace gmg {

// By one thread of each block. Only Hopper and later GPUs can.
__device__ __forceinline__ void prefetch_share(const Prefetch& range) {
#if __CUDA_ARCH__ >= 900
  constexpr uint32_t kChunk = Prefetch::kChunkBytes;
#pragma unroll 1
  for (uint32_t i = blockIdx.x * gridDim.y + blockIdx.y; i < range.chunks;
       i += gridDim.x * gridDim.y)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(range.data + i * kChunk),
                 "n"(kChunk));
#endif
}

}  // namespace gmg
