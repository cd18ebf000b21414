// The grouped GEMM on Hopper; kernels/gemm.h says what it computes.
//
// Weights are wgmma's A and the rows of x its B, whose width may be any multiple of 16. So a tile
// is as wide as its group needs, and ragged groups waste next to nothing. Blocks are persistent,
// and two on adjacent weights share each load of x. Their warps are, in order:
//
//   8 consumers   in two warpgroups, which also run the epilogue; row_consumer.cuh has three
//   1 loader        fills a pipeline of stages by TMA
//   1 scheduler     reads the groups' sizes and lists the block's tiles
//   2 helpers       trim stages where groups split k, or fetch block scales
//   4 fillers       only for operands that TMA cannot load
//
// Every sum runs over k in the same order, whatever the tile, the layout or the source.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "common/registry.h"
#include "kernels/shared/device/elements.cuh"
#include "kernels/shared/device/launch.cuh"
#include "kernels/shared/device/tma.h"
#include "kernels/sm90/gemm/mainloop_dense.cuh"
#include "kernels/sm90/gemm/mainloop_fp8_block.cuh"
#include "kernels/sm90/gemm/producer_convert.cuh"
#include "kernels/sm90/gemm/producer_scale.cuh"
#include "kernels/sm90/gemm/producer_tma.cuh"
#include "kernels/sm90/gemm/product.cuh"
#include "kernels/sm90/gemm/scheduler.cuh"

namespace gmg::sm90::grouped {

template <class S>
__device__ __forceinline__ Block<S> block_of(const Params& params) {
  extern __shared__ __align__(1024) uint8_t shared[];
  // The shuffle keeps the address in a register. Working it out again takes a slow instruction.
  void* memory = __cvta_shared_to_generic(__shfl_sync(~0u, cute::cast_smem_ptr_to_uint(shared), 0));
  return {params, *static_cast<typename Block<S>::Memory*>(memory)};
}

// A stage is full after `arrivals`. `producers` warps follow the tiles beside the consumers.
template <class S>
__device__ __forceinline__ void set_up(const Block<S>& block, int warp, int arrivals, int producers,
                                       int landings = 1) {
  auto& memory = block.memory;
  if (warp == S::kConsumerWarps && cute::elect_one_sync()) {
    if (!S::kConverts) cute::prefetch_tma_descriptor(&block.params.w);
#pragma unroll
    for (int i = 0; i < kGemmMaxStages; ++i) {
      memory.full[i].init(arrivals);
      memory.empty[i].init((S::kPingPong ? 4 : S::kConsumerWarps) * block.s.cluster);
    }
    cutlass::arch::fence_barrier_init();
  }
  if (warp == S::kConsumerWarps + 2 && cute::elect_one_sync()) {
#pragma unroll
    for (int i = 0; i < kGemmMaxStages; ++i) {
      memory.landed[i].init(landings);
      if (i < Block<S>::kTileSlots)
        memory.tile_full[i].init(1), memory.tile_empty[i].init(S::kConsumerWarps + producers);
      if (i < 2) memory.turn[i].init(4);
    }
    memory.scales_full.init(kHelpers / 32), memory.scales_empty.init(S::kConsumerWarps);
    cutlass::arch::fence_barrier_init();
  }
  block.s.cluster > 1 ? cute::cluster_sync() : __syncthreads();
}

// A block must outlast the other's arrivals at its barriers.
template <class S>
__device__ __forceinline__ void leave(const Block<S>& block) {
  __syncwarp();
  if (block.s.cluster > 1) cute::cluster_arrive_relaxed(), cute::cluster_wait();
}

template <class S, bool WMajorK, bool XMajorK>
__global__ void __launch_bounds__(S::kThreads, 1)
    grouped_gemm(const __grid_constant__ Params params) {
  constexpr int kWriters = (S::kSource != GemmSource::kElements) + 4 * S::kConverts;
  const Block<S> block = block_of<S>(params);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  set_up(block, warp, kWriters, kWriters + 2 * (block.trims() || block.has_block_scales()));

  if (const int role = warp - S::kConsumerWarps; role < 0) {
    cutlass::arch::warpgroup_reg_alloc<S::kConverts ? 176 : S::kConsumerWarps == 12 ? 152 : 232>();
    std::conditional_t<S::kUnswapped, Fp8BlockMainloop<S>, DenseMainloop<S, WMajorK, XMajorK>>{
        block, warp / 4}
        .run();
  } else if (role < 4) {
    cutlass::arch::warpgroup_reg_dealloc<S::kConsumerWarps == 12 ? 56 : 40>();
    if (role == 0) {
      if constexpr (S::kSource != GemmSource::kElements)
        TmaProducer<S>{block}.template load_stages<WMajorK, XMajorK>();
    } else if (role == 1) {
      Scheduler<S>{block}.run();
    } else if (block.trims()) {
      TmaProducer<S>{block}.trim_stages();
    } else if (block.has_block_scales()) {
      if constexpr (S::kHasBlockScales) ScaleProducer<S>{block}.run();
    }
  } else if constexpr (S::kConverts) {
    cutlass::arch::warpgroup_reg_dealloc<120>();
    ConvertProducer<S>{block}.run();
  }
  leave(block);
}

template <class Element>
ByteMatrices matrices_of(const Operand& of, int rows, int k, int groups) {
  return {of.data,
          int64_t{of.k_major ? k : rows} * int{sizeof(Element)},
          of.k_major ? rows : k,
          of.group_stride ? groups : 1,
          of.line_stride(),
          of.group_stride,
          of.k_major};
}

template <class S>
CUtensorMap result_map(const GemmProblem& p) {
  return box_map({p.out.data, 2 * int64_t{p.n}, p.out_rows(), 1, 2 * p.out_row_stride, 0},
                 S::kUnswapped ? 16 : kSubtileTokens);
}

template <class S>
Grid grid_of(const GemmProblem& p, const GemmSchedule& s) {
  return {.blocks = dim3(s.clusters, s.cluster),
          .threads = S::kThreads,
          .shared_bytes = int{sizeof(typename Block<S>::Memory)} + s.stages * s.stage_bytes,
          .cluster = s.cluster,
          .pdl = p.pdl};
}

template <class S, bool WMajorK, bool XMajorK>
void launch_ordered(const GemmProblem& p, const GemmSchedule& s, const Stream& stream) {
  using Element = typename S::Element;
  Params params{s, p};
  if (s.stores_boxes) params.out = result_map<S>(p);
  if (S::kSource != GemmSource::kElements && p.k > 0) {
    const ByteMatrices x = matrices_of<Element>(p.x, p.rows, p.k, p.groups);
    if (!XMajorK) params.x[0] = box_map(x, 64 / s.cluster);
    for (int width = S::kStep; XMajorK && width <= s.tokens; width += S::kStep)
      params.x[width / 16 - 1] = box_map(x, width / s.cluster);
    if (!S::kConverts && p.groups > 0)
      params.w =
          box_map(matrices_of<Element>(p.w, p.n, p.k, p.groups), WMajorK ? S::kWeightRows : 64);
  }
  launch<grouped_gemm<S, WMajorK, XMajorK>>(stream, grid_of<S>(p, s), params);
}

template <class S>
void launch_grouped_gemm(const GemmProblem& p, const GemmSchedule& s, const Stream& stream) {
  if constexpr (!S::kConverts && !S::kFp8) {
    if (!p.x.k_major)
      return (p.w.k_major ? launch_ordered<S, true, false>
                          : launch_ordered<S, false, false>)(p, s, stream);
    if (!p.w.k_major) return launch_ordered<S, false, true>(p, s, stream);
  }
  launch_ordered<S, true, true>(p, s, stream);
}

template <class S>
GemmKernel kernel_of() {
  const DType dtype = S::kFp8 ? DType::kE4M3 : kDTypeOf<typename S::Element>;
  return {concat("gemm_", source_name(S::kSource, S::kFormat), "_", dtype, "_", S::kTokens, "x",
                 S::kWeightRows,
                 S::kUnswapped  ? "_rows_first"
                 : S::kPromotes ? "_promoting"
                                : ""),
          dtype,
          S::kSource,
          S::kFormat,
          S::kPromotes,
          S::kConsumers,
          S::kWeightRows,
          S::kTokens,
          S::kStep,
          sizeof(typename Block<S>::Memory),
          launch_grouped_gemm<S>};
}

// The shapes that instances use.

template <class Element>
using PingPong = Shape<Element, 2, 192, Consumers::kPingPong, false>;
template <class Element>
using Cooperative = Shape<Element, 1, 256, Consumers::kCooperative, false>;
template <class Element>
using Promoting = Shape<Element, 1, 192, Consumers::kCooperative, true>;
template <class Element>
using Unswapped = Shape<Element, 1, 192, Consumers::kUnswapped, true>;
template <class Element, bool Promotes = false>
using Gathering = Shape<Element, 1, 128, Consumers::kCooperative, Promotes, GemmSource::kElements>;
template <class Element, WeightFormat Format, bool Promotes = false>
using Dequantizing = Shape<Element, 1, Promotes ? 128 : 192, Consumers::kCooperative, Promotes,
                           GemmSource::kDequantized, Format>;

}  // namespace gmg::sm90::grouped
