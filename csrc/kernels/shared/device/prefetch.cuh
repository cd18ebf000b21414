// Brings a later kernel's first weights into L2 while memory would otherwise be idle.
#pragma once

#include "common/array.h"
#include "common/operand.h"

namespace gmg {

// By one thread, for the aligned chunks of 16 bytes among these. Only Hopper and later GPUs can.
__device__ __forceinline__ void prefetch_bytes(const uint8_t* from, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  const uint32_t skipped = -reinterpret_cast<uintptr_t>(from) % 16;
  if (bytes >= skipped + 16)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from + skipped),
                 "r"((bytes - skipped) & ~15u));
#endif
}

// By one thread of each block.
__device__ __forceinline__ void prefetch_share(const Prefetch& range) {
  constexpr uint32_t kChunk = Prefetch::kChunkBytes;
#pragma unroll 1
  for (uint32_t i = blockIdx.x * gridDim.y + blockIdx.y; i < range.chunks;
       i += gridDim.x * gridDim.y)
    prefetch_bytes(range.data + i * kChunk, kChunk);
}

// Likewise for the start of a shared expert that has joined `w`, which no routing holds back.
__device__ __forceinline__ void prefetch_appended(const Operand& w) {
  constexpr int64_t kMaxBytes = 6 << 20;  // for each GEMM: about what memory delivers meanwhile
  if (!w.appended.data || reinterpret_cast<uintptr_t>(w.appended.data) % 16 != 0 ||
      w.row_stride != w.row_bytes())
    return;
  const uint32_t chunks = min(w.rows * w.row_stride, kMaxBytes) / Prefetch::kChunkBytes;
  prefetch_share({w.appended.data, chunks});
  if (w.spec.block_rows == 1 && reinterpret_cast<uintptr_t>(w.appended.scale) % 16 == 0)
    prefetch_share({w.appended.scale, uint32_t(uint64_t{chunks} * w.scale_groups.row_bytes) /
                                          uint32_t(w.row_stride)});
}

}  // namespace gmg
