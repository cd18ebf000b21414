// The two warps that fetch block scales, a batch of stages at a time.
//
// For each stage they write the products of x's and w's scales, in the order in which the
// consumer threads meet their rows of x. Adjacent lanes load a batch's scales, which are
// adjacent too.
#pragma once

#include "kernels/sm90/gemm/block.cuh"

namespace gmg::sm90::gemm {

template <class S>
struct ScaleProducer : Block<S> {
  using B = Block<S>;
  using B::memory, B::p, B::kBatch;
  // The rows that the warps cover with one vector of four a thread.
  static constexpr int kSpan = 4 * kAssistThreads / kBatch, kVectors = S::kTokens / kSpan;
  // A narrow stride saves a third of the instructions. The planner has checked that it fits.
  using Stride = std::conditional_t<S::kUnswapped, uint32_t, uint64_t>;

  const int own_stage = threadIdx.x % kBatch, own = threadIdx.x % kAssistThreads / kBatch;
  const Stride stride = __shfl_sync(~0u, Stride(4 * p.x.scale_row_stride), lane_id());

  // Rows past the tile's get its last row's scale.
  __device__ __forceinline__ void fetch(const Tile& tile, int stage,
                                        float (&scales)[kVectors][4]) const {
    const Operand &x = p.x, &w = p.w;
    auto start = reinterpret_cast<uintptr_t>(x.block_scales() + tile.out_row * x.scale_row_stride +
                                             stage * x.scale_k_stride);
    uint32_t first = own / 4 * 16 + own % 4 * 2, last = tile.rows - 1;
    // Keeps the compiler from holding every row's address in registers.
    asm volatile("" : "+l"(start), "+r"(first), "+r"(last));
    const float of_w =
        __ldg(w.block_scales_of(tile.group) +
              min(tile.n, p.n - 1) / kFp8Block * w.scale_row_stride + stage * w.scale_k_stride);
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i) {
      const uint32_t row =
          first + i / 4 * kSpan + (S::kUnswapped ? i % 4 / 2 + i % 2 * 8 : i % 4 / 2 * 8 + i % 2);
      scales[i / 4][i % 4] =
          __ldca(reinterpret_cast<const float*>(start + uint64_t{stride} * min(row, last)));
    }
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i) scales[i / 4][i % 4] *= of_w;
  }

  __device__ __forceinline__ void run() const {
    uint32_t place = 0;
    this->for_each_tile([&](const Tile& tile, uint32_t) {
      const int stages = B::stages_of(tile);
#pragma unroll 1
      for (int first = 0; first < stages; first += kBatch, place ^= 1) {
        float scales[kVectors][4];
        fetch(tile, min(first + own_stage, stages - 1), scales);
        memory.scales_empty.wait(place ^ 1);  // passes at once the first time
        float* to = memory.block_scales[place] + own_stage * B::kScalePitch + 4 * own;
#pragma unroll
        for (int v = 0; v < kVectors; ++v) store(to + kSpan * v, bit_cast<float4>(scales[v]));
        warp_arrive(memory.scales_full);
      }
    });
  }
};

}  // namespace gmg::sm90::gemm
