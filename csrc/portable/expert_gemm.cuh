// GEMM for few rows an expert; core/expert_gemm.h says what it computes.
//
// A block streams a run of one expert's weight rows, tile after tile, through a ring of stages that
// cp.async fills and that never drains between tiles. Weights are mma's A and tokens its B, so one
// token costs an eighth of a tile and not a sixteenth. The eight warps split a stage by rows and by
// K, and add their sums through shared memory at the end of each tile.
//
// Blocks are short-lived, and two or three share an SM. So the hardware balances the load, whatever
// the routing, and one block's start and end hide behind the others' loads.
#pragma once

#include "core/registry.h"
#include "device/elements.cuh"
#include "parts/combine.cuh"
#include "parts/expert_epilogue.cuh"
#include "parts/expert_work.cuh"
#include "portable/expert_loader.cuh"

namespace gmg {

// Multiplies the group's rows by the weight rows [begin, end) of each part. If `x_pending`, the
// previous kernel may still be writing x, and the ring is filled with weights while it does.
template <class Format, class T, int TokenTiles>
__device__ __forceinline__ void stream_tiles(const ExpertGemm& p, const ExpertSchedule& schedule,
                                             const Work& work, int begin, int end, bool x_pending,
                                             GroupRows& rows, uint8_t* memory) {
  using namespace expert_stage;
  const ExpertTile& tile = schedule.tile;
  const int count = __shfl_sync(~0u, work.count, 0);
  int slot = work.first + threadIdx.x;
  if (p.source == RowSource::kTable && threadIdx.x < count) slot = __ldcg(p.table.sorted + slot);

  const uint32_t stage_bytes = bytes(Format::kFormat, tile.rows, tile.across, count);
  int stages = 2;
#pragma unroll
  for (int more = 3; more <= kMostStages; ++more) {
    stages += more * stage_bytes <= schedule.shared_bytes;
  }
  const uint32_t ring = __cvta_generic_to_shared(memory), ring_end = ring + stages * stage_bytes;

  WeightLoader<Format> weights(p.weights, schedule, work.expert, begin);
  const int ahead = x_pending ? stages - 1 : 1;
#pragma unroll 1
  for (int i = 0; i < ahead && weights.first < end; ++i) weights.load_next(ring + i * stage_bytes);

  const ExpertEpilogue epilogue(p, tile, work.expert, count, Format::template gain<T>(),
                                {p.weights, work.expert});
  epilogue.prefetch(begin, end, threadIdx.x);
  if (threadIdx.x < count) rows.set(threadIdx.x, p, slot, work);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int down = warp & (tile.rows / kSliceRows - 1), across = warp >> (tile.log_rows - 5);
  const TokenLoader<Format> tokens(p, schedule, count);
  const Slice own = weights.slice(down, across, tokens.slice_offset(across));
  __syncthreads();
  if (x_pending) wait_for_previous_kernel();

#pragma unroll 1
  for (int i = 0, k = 0, first = begin; i < stages - 1; ++i) {
    if (first < end) {
      if (i >= ahead) weights.load_next(ring + i * stage_bytes);
      tokens.load(ring + i * stage_bytes, k, rows);
    }
    commit_copies();
    k += schedule.stage_k;
    if (k >= p.weights.k) k = 0, first += tile.span;
  }

  uint32_t stage = ring, previous = ring_end - stage_bytes;
#pragma unroll 1
  for (int first = begin; first < end; first += tile.span) {
    float sum[2][TokenTiles][4] = {};
    int k_left = p.weights.k;
#pragma unroll 1
    do {
      stages > 2 ? wait_for_copies<kMostStages - 2>(stages - 2) : wait_for_all_copies();
      __syncthreads();
      if (weights.first < end) {
        tokens.load(previous, weights.k, rows);
        weights.load_next(previous);
      }
      commit_copies();
      if (across * slice_k(Format::kFormat) < k_left) {
        with_token_tiles<TokenTiles>(
            count, [&]<int N>() { Format::template multiply<T, N, 64>(sum, own.in(stage)); });
      }
      previous = stage;
      stage = stage + stage_bytes == ring_end ? ring : stage + stage_bytes;
      k_left -= schedule.stage_k;
    } while (k_left > 0);

    // The sums borrow the stage just used, which is refilled only after the next barrier above.
    float* sums = reinterpret_cast<float*>(memory + (previous - ring));
    __syncthreads();
    deposit(sum, sums, tile, count, down, across);
    __syncthreads();
    epilogue.write<kThreads>(sums, epilogue.column(first, threadIdx.x), rows);
  }
}

template <class Format, class T, int TokenTiles>
__global__ void __launch_bounds__(expert_stage::kThreads,
                                  expert_stage::blocks_on_sm(Format::kFormat, 8 * TokenTiles))
    expert_gemm(const __grid_constant__ ExpertSchedule schedule,
                const __grid_constant__ ExpertGemm p) {
  extern __shared__ __align__(128) uint8_t memory[];
  __shared__ WorkFinder::Shared finder;
  __shared__ GroupRows rows;

  const bool x_pending =
      p.start == ExpertGemm::Start::kEarlyKnowingRows && blockIdx.x < schedule.first_wave;
  const WorkFinder work_finder(p, schedule, blockIdx.x);
  if (!x_pending) wait_for_previous_kernel();
  const Work work = work_finder.find<TokenTiles == 1>(finder, memory);
  allow_next_kernel();

  const int run = schedule.tiles_per_block * schedule.tile.span;
  const int begin = work.row_block * run, end = min(begin + run, schedule.tile.part_rows);
#pragma unroll 1
  for (int row = work.first + work.count; row < work.first + work.count + work.zero_count; ++row) {
#pragma unroll 1
    for (int column = begin + threadIdx.x; column < end; column += blockDim.x) {
      write_float(p.out, int64_t{row} * p.out_stride + column, 0.f);
    }
  }
  if (work.count > 0) {
    stream_tiles<Format, T, TokenTiles>(p, schedule, work, begin, end, x_pending, rows, memory);
  } else if (x_pending) {
    wait_for_previous_kernel();
  }
  if (TokenTiles == 1 && p.source == RowSource::kSumToken)
    sum_if_last<expert_stage::kThreads>({p, 0}, work.row_block, begin, end, threadIdx.x);
}

// One compiled kernel serves every tile height; each is registered under a name of its own.
template <class Format, class T, int TokenTiles>
void register_expert_kernels(const char* format_name) {
  const auto launcher = [](const ExpertGemm& p, const ExpertSchedule& schedule,
                           const Stream& stream) {
    launch<expert_gemm<Format, T, TokenTiles>>(
        stream,
        {.blocks = schedule.groups * schedule.row_blocks.value,
         .threads = expert_stage::kThreads,
         .shared_bytes = schedule.shared_bytes,
         .early = p.start != ExpertGemm::Start::kInOrder},
        schedule, p);
  };
  for (int weight_rows = 32; weight_rows <= 128; weight_rows *= 2) {
    int tokens = 8 * TokenTiles;
    while (!expert_stage::fits(Format::kFormat, weight_rows, tokens)) tokens -= 8;
    if (tokens <= (TokenTiles > 1 ? 8 : 0)) continue;
    Register<ExpertKernel>{
        {concat("experts_", format_name, "_", kDTypeOf<T>, "_", tokens, "x", weight_rows),
         Format::kFormat, kDTypeOf<T>, tokens, weight_rows, launcher}};
  }
}

// A format's kernels: both activation types, for one tile of tokens and for several.
template <class Format>
struct RegisterExpertFormat {
  // MXFP4 scales its sums in FP32, which leaves registers for fewer.
  static constexpr int kMost = Format::kFormat == WeightFormat::kMxfp4 ? 2 : 4;

  explicit RegisterExpertFormat(const char* name) {
    register_expert_kernels<Format, __nv_bfloat16, 1>(name);
    register_expert_kernels<Format, __nv_bfloat16, kMost>(name);
    register_expert_kernels<Format, __half, 1>(name);
    register_expert_kernels<Format, __half, kMost>(name);
  }
};

}  // namespace gmg
