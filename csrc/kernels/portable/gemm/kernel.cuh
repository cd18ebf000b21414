// The GEMM of kernels/gemm.h on mma.sync, for GPUs other than Hopper. It takes a fused problem only
// where the groups split the rows and x has 16 bits.
//
//
// Blocks are persistent, and a tile has 256 weight rows by up to 128 tokens. All eight warps load
// by cp.async, multiply and store. Weights are mma's A, and each width of tile has a loop of its
// own.
#pragma once

#include "kernels/portable/gemm/epilogue.cuh"
#include "kernels/portable/gemm/mainloop_dense.cuh"
#include "kernels/portable/gemm/mainloop_dequant.cuh"
#include "kernels/portable/gemm/scheduler.cuh"

namespace gmg::portable {

template <class Loop>
__global__ void __launch_bounds__(kThreads, 1) grouped_gemm(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) uint8_t pipeline[];
  __shared__ Scheduler<Loop::kMaxWidth> scheduler;
  __shared__ GemmTile tiles[2];
  const GemmProblem& p = params.gemm;
  const bool schedules = Block::warp() == 0;
  if (threadIdx.x == 0) scheduler = {0, p.first_row ? *p.first_row : 0, blockIdx.x};
#pragma unroll 1
  for (int i = -1;; ++i) {
    __syncthreads();
    if (i >= 0 && tiles[i & 1].rows == 0) return;
    if (schedules) scheduler.take(params, tiles[~i & 1]);
    if (i < 0) continue;
    const Block block{p, tiles[i & 1], uint32_t(__cvta_generic_to_shared(pipeline))};
    typename Loop::Accumulators sum = {};
    if (block.tile.k_end > block.tile.k_begin) Loop::multiply(block, sum);
    __syncthreads();  // for the next tile, and for the pipeline
    Block{p, tiles[~i & 1], 0}.prefetch();
    Epilogue<Loop>(block).write(sum);
  }
}

// It is never launched with PDL, and so need not wait for the previous kernel.
template <class Loop>
GemmKernel kernel_of() {
  const DType dtype = kDTypeOf<typename Loop::Element>;
  const QuantSpec& spec = Loop::Format::kSpec;
  return {{kernel_name("gemm_portable", spec.name, dtype), Arch::kPortable, Loop::kMaxWidth,
           kWeightRows},
          dtype,
          spec,
          Producer::kCopies,
          Consumers::kCooperative,
          spec.has_block_scales(),
          false,
          Loop::kMinWidth,
          0,
          0,
          0,
          estimate_portable,
          [](const GemmKernel& kernel, const GemmProblem& p, const GemmSchedule& s, Plan& plan) {
            plan.add(kernel.name.c_str(), grouped_gemm<Loop>,
                     {s.clusters, kThreads, kPipelineBytes}, {p, s.n_blocks});
          }};
}

}  // namespace gmg::portable
