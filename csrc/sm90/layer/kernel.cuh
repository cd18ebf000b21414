// The expert GEMM of a layer on Hopper; core/expert_gemm.h says what it computes.
//
// It has the portable kernel's tiles, formats and sums, but spends far fewer instructions on
// anything other than multiplying, which decoding FP4 at the speed of memory demands. Blocks are
// persistent; an item of work is one group by a run of tiles. The warps have five roles:
//
//   8 multipliers   take a slice of each stage, and hand over their sums at the end of a tile
//   8 finishers     add those up, apply the epilogue and store; two teams take tiles in turn
//   4 gatherers     fetch the group's rows of x
//   2 loaders       fetch weights by TMA, and their scales
//   2 clerks        take items, and look up their rows
//
// A lone warp issues an instruction every six clocks or so, and a stage lasts about 1,250. That is
// why the helpers are so many.
//
// In the down projection only gatherers and finishers wait for the previous kernel, so the ring
// fills with weights meanwhile.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "core/registry.h"
#include "device/elements.cuh"
#include "device/tma.h"
#include "sm90/layer/clerks.cuh"
#include "sm90/layer/finisher.cuh"
#include "sm90/layer/loaders.cuh"
#include "sm90/layer/multiplier.cuh"

namespace gmg::sm90::layer {

inline constexpr int kLayerThreads = 768;

template <class Format>
__device__ __forceinline__ void set_up(const Block<Format>& block, int warp) {
  using B = Block<Format>;
  auto& header = block.header;
  const ExpertSchedule& s = block.s;
  const ExpertGemm& p = block.p;
  if (warp == 23 && cute::elect_one_sync()) {
    cute::prefetch_tma_descriptor(&block.params.weights);
    if (s.scale_loads == ScaleLoads::kBoxes) cute::prefetch_tma_descriptor(&block.params.scales);
#pragma unroll
    for (int i = 0; i <= B::kMostStages; ++i) {
      header.full[i].init(1 + (s.scale_loads == ScaleLoads::kCopies ? 32 * B::kHasScales : 1) +
                          B::kTeam),
          header.empty[i].init(expert_stage::kWarps);
      if (i < 3)
        header.sums_full[i].init(expert_stage::kWarps), header.sums_empty[i].init(B::kTeam / 32);
    }
    cutlass::arch::fence_barrier_init();
  }
  if (warp == 22 && cute::elect_one_sync()) {
#pragma unroll
    for (int i = 0; i < B::kItemSlots; ++i)
      header.item_ready[i].init(1), header.rows_ready[i].init(1);
    header.item_started.init(1);
  }
  if (B::kPerScale > 0 && s.scale_loads == ScaleLoads::kWholeTiles) {
    // Scales that are read past a row's end multiply zeros, and must be finite.
#pragma unroll 1
    for (int at = 16 * threadIdx.x; at < s.tile_scale_slots * s.tile_scale_bytes;
         at += 16 * kLayerThreads) {
      store(block.ring + s.tile_scales + at, uint4{});
    }
    cutlass::arch::fence_view_async_shared();
  }
  if (p.source == RowSource::kRouteToken) {
    wait_for_previous_kernel();
    route_one_token(p, header.choices, block.sums(0));
  }
  __syncthreads();
}

template <class Format, class T>
__global__ void __launch_bounds__(kLayerThreads, 1)
    layer_gemm(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) uint8_t memory[];
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const Block<Format> block{params, memory};
  set_up(block, warp);

  // Six warpgroups start with 80 registers a thread, too few for a multiplier.
  if (warp < 8) {
    cutlass::arch::warpgroup_reg_alloc<112>();
    return Multiplier<Format, T>{block}.run(warp);
  }
  cutlass::arch::warpgroup_reg_dealloc<64>();
  if (warp < 16) {
    Finisher<Format, T>{block}.run(warp / 4 % 2);
  } else if (warp < 20) {
    Loaders<Format>{block}.gather();
  } else if (warp == 20) {
    Loaders<Format>{block}.load_weights();
  } else if (warp == 21) {
    if constexpr (Block<Format>::kHasScales) Loaders<Format>{block}.load_scales();
  } else if (const Clerks<Format> clerks{block}; warp == 22) {
    if (block.p.start != ExpertGemm::Start::kEarlyKnowingRows) wait_for_previous_kernel();
    clerks.deal_first_item();
    if (fills_table(block.p)) fill_table(block.p, block.header.choices);
    allow_next_kernel();
    if (lane_id() == 0) clerks.deal_items();
  } else {
    clerks.look_up_rows();
  }
}

template <class Format, class T>
void launch_layer_gemm(const ExpertGemm& p, const ExpertSchedule& s, const Stream& stream) {
  const Weights& w = p.weights;
  const ByteMatrices bytes{
      w.data, int64_t{w.k} * bits_of(w.format) / 8, w.n, w.experts, w.line_stride, w.expert_stride};
  const int items = s.groups * s.row_blocks.value, blocks = std::min(items, stream.gpu.sms);
  Params params{s, p, box_map(bytes, s.tile.span)};
  if (s.scale_loads == ScaleLoads::kBoxes) {
    const int64_t row = s.scales_of_row;
    params.scales =
        box_map({w.scale, row, w.n, w.experts, row, w.n * row}, s.tile.span, s.scale_pitch);
  }
  launch<layer_gemm<Format, T>>(stream,
                                {.blocks = blocks,
                                 .threads = kLayerThreads,
                                 .shared_bytes = s.shared_bytes,
                                 .early = p.start != ExpertGemm::Start::kInOrder},
                                params);
}

// A format's kernels: both activation types. One compiled kernel serves every tile height.
template <class Format>
struct RegisterLayerFormat {
  explicit RegisterLayerFormat(const char* name) { add<__nv_bfloat16>(name), add<__half>(name); }

  template <class T>
  static void add(const char* format_name) {
    for (int weight_rows = 32; weight_rows <= 128; weight_rows *= 2) {
      const int tokens = expert_stage::persistent::most_tokens(Format::kFormat, weight_rows);
      Register<ExpertKernel>{
          {concat("layer_", format_name, "_", kDTypeOf<T>, "_", tokens, "x", weight_rows),
           Format::kFormat, kDTypeOf<T>, tokens, weight_rows, true, launch_layer_gemm<Format, T>}};
    }
  }
};

}  // namespace gmg::sm90::layer
