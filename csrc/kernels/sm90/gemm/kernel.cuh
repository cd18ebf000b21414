// The GEMM of kernels/gemm.h on Hopper: one persistent kernel, composed of parts.
//
// Weights are usually wgmma's A and the rows of x its B, whose width may be any multiple of 16. So
// a tile is as wide as its group needs, and ragged groups waste next to nothing. The two blocks of
// a cluster share the loads of one operand. A block's warps are, in order:
//
//   8 to 16   consumers, which run the main loop and the epilogue
//   1         the producer's TMA warp
//   1         the tile scheduler, which reads the groups' sizes and lists the block's work tiles
//   2         assist the producer: they gather, trim stages or fetch block scales
//   0 or 4    convert, for operands that TMA cannot load
//
// Every sum runs over k in the same order, whatever the tile, the layout or the producer.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/sm90/gemm/scheduler.cuh"

namespace gmg::sm90::gemm {

// An instance. Each part is a template of the whole, and a Block of it.
template <class Shape, template <class> class P, template <class> class M, template <class> class E,
          template <class> class T = TileScheduler>
struct Gemm : Stage<P, Shape> {
  // clang-format off
  template <class S> using Loads = P<S>;
  template <class S> using Mainloop = M<S>;
  template <class S> using Epilogue = E<S>;
  template <class S> using Scheduler = T<S>;
  // clang-format on
  static constexpr int kThreads =
      32 * Shape::kConsumerWarps + (Stage<P, Shape>::kConverts ? 256 : 128);
};

// An instance for one order of each operand, which is what gets compiled.
template <class G, bool WMajorK, bool XMajorK>
struct Ordered : G {
  static constexpr bool kWMajorK = WMajorK, kXMajorK = XMajorK;
};

// A main loop builds its epilogue, so what it asks of that is between those two.
template <class S>
concept Composed =
    requires(typename S::template Loads<S> producer, Params params, const Plan& plan) {
      producer.describe(params, plan);  // on the host: makes the TMA descriptors
      int{producer.warps()};            // that follow the work tiles
      producer.load(), producer.assist();
      &S::template Mainloop<S>::run, &S::template Scheduler<S>::run;
    };

template <class S>
__device__ __forceinline__ Block<S> block_of(const Params& params) {
  extern __shared__ __align__(1024) uint8_t shared[];
  // The shuffle keeps the address in a register. Working it out again takes a slow instruction.
  void* memory = __cvta_shared_to_generic(__shfl_sync(~0u, cute::cast_smem_ptr_to_uint(shared), 0));
  return {params, *static_cast<typename Block<S>::Memory*>(memory)};
}

// `producers` warps follow the tiles beside the consumers.
template <class S>
__device__ __forceinline__ void set_up(const Block<S>& block, int warp, int producers) {
  auto& memory = block.memory;
  if (warp == S::kConsumerWarps && cute::elect_one_sync()) {
    if (!S::kConverts) cute::prefetch_tma_descriptor(&block.params.w);
#pragma unroll
    for (int i = 0; i < kGemmMaxStages; ++i) {
      memory.full[i].init(S::kArrivals + 32 * block.has_odd_rows());
      memory.empty[i].init((S::kPingPong ? 4 : S::kConsumerWarps) * block.s.cluster);
    }
    cutlass::arch::fence_barrier_init();
  }
  if (warp == S::kConsumerWarps + 2 && cute::elect_one_sync()) {
#pragma unroll
    for (int i = 0; i < kGemmMaxStages; ++i) {
      memory.landed[i].init(S::kLandings);
      if (i < Block<S>::kTileSlots)
        memory.tile_full[i].init(1), memory.tile_empty[i].init(S::kConsumerWarps + producers);
      if (i < 2) memory.turn[i].init(4);
    }
    memory.scales_full.init(kAssistThreads / 32), memory.scales_empty.init(S::kConsumerWarps);
    cutlass::arch::fence_barrier_init();
  }
  block.s.cluster > 1 ? cute::cluster_sync() : __syncthreads();
}

template <Composed S>
__global__ void __launch_bounds__(S::kThreads, 1)
    grouped_gemm(const __grid_constant__ Params params) {
  using Loads = typename S::template Loads<S>;
  const Block<S> block = block_of<S>(params);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  set_up(block, warp, Loads{block}.warps());

  if (const int role = warp - S::kConsumerWarps; role < 0) {
    cutlass::arch::warpgroup_reg_alloc<S::kConsumerRegisters>();
    typename S::template Mainloop<S>{block, warp / 4}.run();
  } else if (S::kGathers || role < 4) {
    cutlass::arch::warpgroup_reg_dealloc<S::kProducerRegisters>();
    if (role == 0) {
      Loads{block}.load();
    } else if (role == 1) {
      typename S::template Scheduler<S>{block}.run();
    } else {
      Loads{block}.assist();
    }
  } else if constexpr (S::kConverts) {
    cutlass::arch::warpgroup_reg_dealloc<120>();
    Loads{block}.convert();
  }
  // A block must outlast the other's arrivals at its barriers.
  __syncwarp();
  if (block.s.cluster > 1) cute::cluster_arrive_relaxed(), cute::cluster_wait();
}

// `Found` are the orders that are settled: w's, and then x's.
template <class G, bool... Found>
void add(const GemmKernel& kernel, const GemmProblem& p, const GemmSchedule& s, Plan& plan) {
  if constexpr (sizeof...(Found) < 2) {
    constexpr Major kMajor = sizeof...(Found) == 0 ? G::kWMajor : G::kXMajor;
    (sizeof...(Found) == 0 ? p.w : p.x).k_major
        ? add<G, Found..., kMajor != Major::kRows>(kernel, p, s, plan)
        : add<G, Found..., kMajor == Major::kK>(kernel, p, s, plan);
  } else {
    using S = Ordered<G, Found...>;
    Params params{s, p};
    if (s.stores_boxes) {
      params.out =
          box_map(plan, {p.out.data, 2 * int64_t{p.n}, p.out_rows(), 1, 2 * p.out_row_stride, 0},
                  S::kUnswapped ? 16 : kSubtileTokens);
    }
    S::template Loads<S>::describe(params, plan);
    plan.add(kernel.name.c_str(), grouped_gemm<S>,
             {.blocks = {s.clusters, s.cluster},
              .threads = S::kThreads,
              .shared_bytes = kernel.fixed_bytes + s.stages * s.stage_bytes,
              .cluster = s.cluster,
              .pdl = p.pdl},
             params);
  }
}

template <class G>
GemmKernel kernel_of() {
  constexpr const char* kProducers[] = {"tma", "elements", "convert",  "runs",      "",
                                        "",    "gather",   "gather_k", "transposed"};
  const DType dtype = kDTypeOf<typename G::Element>;
  const QuantSpec& spec = G::Format::kSpec;
  const std::string tile = concat(G::kTokens, "x", G::kWeightRows,
                                  G::kUnswapped        ? "_unswapped"
                                  : G::kPromotes       ? "_promoting"
                                  : G::Format::kRagged ? "_ragged"
                                                       : "");
  return {{kernel_name("gemm", kProducers[int(G::kProducer)], spec.name, dtype, tile), Arch::kSm90,
           G::kTokens, G::kWeightRows},
          dtype,
          spec,
          G::kProducer,
          G::kConsumers,
          G::kPromotes,
          G::kNeedsAlignedScales,
          G::kStep,
          sizeof(typename Block<G>::Memory),
          G::kWBytes,
          128 * G::kXBlocks,
          estimate_sm90,
          add<G>,
          G::template Scheduler<G>::kDepends,
          G::kStageK,
          G::kScalePitch,
          G::kMayHaveOddRows};
}

template <class... G>
struct Instances : Register<GemmKernel> {
  Instances() : Register{kernel_of<G>()...} {}
};

}  // namespace gmg::sm90::gemm
