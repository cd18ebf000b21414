// The grouped GEMM on mma.sync, for GPUs other than Hopper. It computes what kernels/gemm.h
// says, and of kernels/fused_gemm.h the part where the groups split the rows and x has 16 bits.
//
// Blocks are persistent, and a tile has 256 weight rows by up to 128 tokens. All eight warps load
// by cp.async, multiply and store. Weights are mma's A, and each width of tile has a loop of its
// own.
#pragma once

#include "common/registry.h"
#include "kernels/portable/gemm/epilogue.cuh"
#include "kernels/portable/gemm/mainloop_dense.cuh"
#include "kernels/portable/gemm/mainloop_dequant.cuh"
#include "kernels/portable/gemm/scheduler.cuh"
#include "kernels/shared/device/elements.cuh"
#include "kernels/shared/device/launch.cuh"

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
    const Block block{p, params.fusion, tiles[i & 1], uint32_t(__cvta_generic_to_shared(pipeline))};
    typename Loop::Accumulators sum = {};
    if (block.tile.k_end > block.tile.k_begin) Loop::multiply(block, sum);
    __syncthreads();  // for the next tile, and for the pipeline
    Block{p, params.fusion, tiles[~i & 1], 0}.prefetch();
    Epilogue<Loop>(block).write(sum);
  }
}

// It is never launched with PDL, and so need not wait for the previous kernel.
template <class Loop>
void launch_fused(const GemmProblem& p, const Fusion& fusion, const GemmSchedule& s,
                  const Stream& stream) {
  launch<grouped_gemm<Loop>>(stream, {s.clusters, kThreads, kPipelineBytes},
                             Params{p, fusion, s.n_blocks});
}

// One compiled kernel serves both families.
template <class Loop>
struct RegisterLoop {
  static constexpr bool kFp8 = sizeof(typename Loop::Element) == 1,
                        kDequantizes = Loop::kFormat != WeightFormat::kDense;

  RegisterLoop() {
    const DType dtype = kFp8 ? DType::kE4M3 : kDTypeOf<typename Loop::Element>;
    const GemmSource source = kDequantizes ? GemmSource::kDequantized : GemmSource::kElements;
    const std::string name = concat(
        "portable_", kDequantizes ? source_name(source, Loop::kFormat) : "dense", "_", dtype);
    const int step = Loop::kMinWidth;
    Register<GemmKernel>{{"gemm_" + name, dtype, source, Loop::kFormat,
                          kFp8 || Loop::kFormat == WeightFormat::kFp8, Consumers::kCooperative,
                          kWeightRows, Loop::kMaxWidth, step, 0,
                          [](const GemmProblem& p, const GemmSchedule& s, const Stream& stream) {
                            launch_fused<Loop>(p, {}, s, stream);
                          },
                          Arch::kPortable}};
    if (kFp8) return;
    Register<FusedKernel>{{"fused_" + name, dtype, Loop::kFormat, false, false, kWeightRows,
                           Loop::kMaxWidth, step, 0, 0, 0, launch_fused<Loop>, Arch::kPortable}};
  }
};

}  // namespace gmg::portable
