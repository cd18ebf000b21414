// The skinny GEMMs of a layer on Hopper; kernels/skinny_gemm.h says what they compute.
//
// It has the portable kernel's tiles, formats and sums, but spends far fewer instructions on
// anything other than multiplying, which dequantising FP4 at the speed of memory demands. Blocks
// are persistent; a work tile is one group by a range of tiles. The warps have five roles:
//   8 consumers   multiply a warp tile of each stage, and hand over their sums at the end of a tile
//   8 epilogue    add those up, apply the epilogue and store; two warpgroups take tiles in turn
//   4 gather      fetch the group's rows of x
//   2 TMA         fetch weights, and their scales
//   2 scheduler   draw work tiles, and look up their rows
//
// A lone warp issues an instruction every six clocks or so, and a stage lasts about 1,250. That is
// why so many warps do not multiply.
//
// With `Pair`, one launch runs both GEMMs and the pipeline does not drain between them: only the
// gather threads wait, and only for their own group's activations. One token takes two launches of
// the kernel for one GEMM, which starts sooner. With up to eight tokens each block also routes
// them; see router.cuh.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/sm90/skinny_gemm/consumer.cuh"
#include "kernels/sm90/skinny_gemm/epilogue.cuh"
#include "kernels/sm90/skinny_gemm/producers.cuh"
#include "kernels/sm90/skinny_gemm/scheduler.cuh"

namespace gmg::sm90::skinny {

inline constexpr int kBlockThreads = 768;

// Scales that are read past a row's end multiply zeros, and must be finite.
template <class Format>
__device__ __forceinline__ void clear_tile_scales(const Block<Format>& block, int thread,
                                                  int threads) {
  const SkinnySchedule& last = block.all.gemms[block.pair].schedule;
  const int end = last.tile_scales + last.tile_scale_slots * last.tile_scale_bytes;
#pragma unroll 1
  for (int at = block.s.tile_scales + 16 * thread; at < end; at += 16 * threads)
    store(block.pipeline + at, uint4{});
  fence_proxy_async();
}

template <class Format>
__device__ __forceinline__ void set_up(const Block<Format>& block, int warp) {
  using B = Block<Format>;
  auto& header = block.header;
  if (warp == 23 && cute::elect_one_sync()) {
#pragma unroll
    for (int i = 0; i <= B::kMaxStages; ++i) {
      header.full[i].init(1 + 32 * B::kHasScales + B::kWarpgroup);
      header.empty[i].init(skinny_stage::kWarps);
      if (i < 3)
        header.sums_full[i].init(skinny_stage::kWarps),
            header.sums_empty[i].init(B::kWarpgroup / 32);
    }
    cutlass::arch::fence_barrier_init();
  }
  if (warp == 21 && cute::elect_one_sync()) {
#pragma unroll
    for (int i = 0; i < B::kWorkSlots; ++i)
      header.work_ready[i].init(1), header.rows_ready[i].init(1);
    header.work_started.init(1);
  }
  if (warp < 20) {
    if constexpr (B::kPerScale > 0) clear_tile_scales(block, threadIdx.x, 20 * 32);
  } else if (warp == 20 && cute::elect_one_sync()) {
#pragma unroll
    for (int number = 0; number < 2 && (number == 0 || block.pair); ++number) {
      const GemmParams& gemm = block.all.gemms[number];
#pragma unroll
      for (int i = 0; i < 2 && (i == 0 || gemm.gemm.weights.appended.data); ++i) {
        cute::prefetch_tma_descriptor(gemm.weights + i);
        if (gemm.schedule.scale_loads == ScaleLoads::kBoxes)
          cute::prefetch_tma_descriptor(gemm.scales + i);
      }
    }
  }
  __syncthreads();
}

template <class Format, class T, bool Pair>
__global__ void __launch_bounds__(kBlockThreads, 1)
    skinny_gemm(const __grid_constant__ Params params) {
  using B = Block<Format>;
  extern __shared__ __align__(1024) uint8_t memory[];
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const B first{params, memory, Pair, 0};
  set_up(first, warp);
  const auto in_each_gemm = [&](auto run) __attribute__((always_inline)) {
    Progress progress;
#pragma unroll 1
    for (int number = 0; number <= Pair; ++number)
      run(B{params, memory, Pair, Pair ? number : 0}, progress);
  };

  // Six warpgroups start with 80 registers a thread, too few for a consumer.
  if (warp < 8) {
    if (first.p.source == RowSource::kRouteToken) Router<Format>{first}.route();
    cutlass::arch::warpgroup_reg_alloc<128>();
    return Consumer<Format, T>::run(first, warp);
  }
  if (warp < 16) {
    cutlass::arch::warpgroup_reg_dealloc<72>();
    if (first.p.slots.shared) EpilogueWarps<Format, T>{first}.start_on_shared_expert(warp - 8);
    in_each_gemm([&](const B& block, Progress& done) {
      EpilogueWarps<Format, T>{block}.run(done, warp / 4 % 2);
    });
    if (!Pair && first.p.source == RowSource::kSumToken)
      EpilogueWarps<Format, T>{first}.sum_slots();
    return;
  }
  cutlass::arch::warpgroup_reg_dealloc<40>();
  if (warp < 20) {
    in_each_gemm([](const B& block, Progress& done) { Producers<Format>{block}.gather(done); });
  } else if (warp == 20) {
    in_each_gemm(
        [](const B& block, Progress& done) { Producers<Format>{block}.load_weights(done); });
  } else if (warp == 21) {
    if constexpr (B::kHasScales)
      in_each_gemm(
          [](const B& block, Progress& done) { Producers<Format>{block}.load_scales(done); });
  } else if (warp == 22) {
    TileScheduler<Format>{first}.start_handing_out();
    if (lane_id() == 0)
      in_each_gemm([&](const B& block, Progress& done) {
        TileScheduler<Format>{block}.hand_out_work(done);
      });
  } else {
    TileScheduler<Format>{first}.start_looking_up();
    in_each_gemm(
        [](const B& block, Progress& done) { TileScheduler<Format>{block}.look_up_rows(done); });
  }
}

inline GemmParams params_of(const SkinnyGemm& p, const SkinnySchedule& s, const Plan& plan) {
  GemmParams gemm{s, p};
  for (int i = 0; i <= p.weights.appends(); ++i) {
    const Operand w = i == 0 ? p.weights.stack() : p.weights.last();
    const Operand lines = s.aligned ? w : w.in_pairs();
    // Where rows straddle lines, L2 would drop the rest of one before the next stage wants it.
    const int promotion = s.aligned && w.straddles_lines() ? 64 : 128;
    gemm.weights[i] = box_map(plan,
                              {w.data, lines.row_bytes(), lines.rows, w.groups, lines.row_stride,
                               w.group_stride, promotion},
                              s.aligned ? s.tile.span : s.tile.span / 2,
                              s.aligned ? 128 : skinny_stage::persistent::kRaggedLineBytes);
    if (const int64_t row = s.scales_of_row; s.scale_loads == ScaleLoads::kBoxes)
      gemm.scales[i] = box_map(plan, {w.scale, row, w.rows, w.groups, row, w.rows * row},
                               s.tile.span, s.scale_pitch);
  }
  return gemm;
}

// A format's kernels: both activation types. One compiled kernel serves every tile height.
template <WeightFormat Format>
struct RegisterSkinny {
  RegisterSkinny() { list<__nv_bfloat16>(), list<__half>(); }

  template <class T, bool Pair>
  static void add_gemms(const SkinnyKernel& kernel, const Params& params, Plan& plan) {
    const GemmParams &first = params.gemms[0], &last = params.gemms[Pair];
    const auto work = [](const SkinnySchedule& s) -> int { return s.groups * s.row_blocks.value; };
    auto function = skinny_gemm<Format, T, Pair>;
    if constexpr (HasRaggedForm<Format>) {
      if (first.gemm.has_ragged_rows() || last.gemm.has_ragged_rows())
        function = skinny_gemm<typename Format::RaggedForm, T, Pair>;
    }
    plan.add(kernel.name.c_str(), function,
             {.blocks = std::min(std::max(work(first.schedule), work(last.schedule)), plan.gpu.sms),
              .threads = kBlockThreads,
              .shared_bytes = first.schedule.shared_bytes,
              .pdl = first.gemm.start != SkinnyGemm::Start::kInOrder},
             params);
  }

  template <class T>
  static void add(const SkinnyKernel& kernel, const SkinnyGemm& p, const SkinnySchedule& s,
                  Plan& plan) {
    add_gemms<T, false>(kernel, {params_of(p, s, plan)}, plan);
  }

  template <class T>
  static void add_pair(const SkinnyPair& p, Plan& plan) {
    const Params both{params_of(p.up, p.up_schedule, plan),
                      params_of(p.down, p.down_schedule, plan)};
    if (p.down.source != RowSource::kSumToken) return add_gemms<T, true>(p.up_kernel, both, plan);
    add_gemms<T, false>(p.up_kernel, both, plan);
    add_gemms<T, false>(p.down_kernel, {both.gemms[1]}, plan);
  }

  template <class T>
  static void list() {
    for (int rows = 32; rows <= 128; rows *= 2) {
      const int tokens = skinny_stage::persistent::max_tokens(Format::kSpec, rows);
      const std::string name =
          kernel_name("skinny_tma", Format::kSpec.name, kDTypeOf<T>, concat(tokens, "x", rows));
      Register<SkinnyKernel>{{{name, Arch::kSm90, tokens, rows},
                              kDTypeOf<T>,
                              Format::kSpec,
                              true,
                              add<T>,
                              add_pair<T>}};
    }
  }
};

}  // namespace gmg::sm90::skinny
