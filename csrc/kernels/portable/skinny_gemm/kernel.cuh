// GEMM for few rows an expert; kernels/skinny_gemm.h says what it computes.
//
// A block streams a range of one expert's weight rows, tile after tile, through a pipeline of
// stages that cp.async fills and that never drains between tiles. Weights are mma's A and tokens
// its B, so one token costs an eighth of a tile and not a sixteenth. The eight warps split a stage
// by rows and by K, and add their sums through shared memory at the end of each tile.
//
// Blocks are short-lived, and two or three share an SM. So the hardware balances the load, whatever
// the routing, and one block's start and end hide behind the others' loads.
#pragma once

#include "kernels/portable/skinny_gemm/loader.cuh"

#include "kernels/shared/epilogue/combine.cuh"
#include "kernels/shared/epilogue/skinny.cuh"
#include "kernels/shared/skinny_work.cuh"

namespace gmg {

// Multiplies the group's rows by the weight rows [begin, end) of each part. If `x_pending`, the
// previous kernel may still be writing x, and the pipeline is filled with weights while it does.
template <class Format, class T, int TokenTiles>
__device__ __forceinline__ void stream_tiles(const SkinnyGemm& p, const SkinnySchedule& schedule,
                                             const Work& work, int begin, int end, bool x_pending,
                                             GroupRows& rows, uint8_t* memory) {
  using namespace skinny_stage;
  const SkinnyTile& tile = schedule.tile;
  const int count = __shfl_sync(~0u, work.count, 0);
  int slot = work.first + threadIdx.x;
  if (p.source == RowSource::kTable && threadIdx.x < count) slot = __ldcg(p.table.sorted + slot);

  constexpr QuantSpec kSpec = Format::kSpec;
  const uint32_t stage_bytes = bytes(kSpec, schedule.x_start, tile.rows, tile.across, count);
  int stages = 2;
#pragma unroll
  for (int more = 3; more <= kMaxStages; ++more) {
    stages += more * stage_bytes <= schedule.shared_bytes;
  }
  const uint32_t pipeline = __cvta_generic_to_shared(memory),
                 pipeline_end = pipeline + stages * stage_bytes;

  WeightLoader<Format> weights(p.weights, schedule, work.expert, begin);
  const int ahead = x_pending ? stages - 1 : 1;
#pragma unroll 1
  for (int i = 0; i < ahead && weights.first < end; ++i)
    weights.load_next(pipeline + i * stage_bytes);

  const SkinnyEpilogue epilogue(p, tile, work.expert, count, kSkinnyFactor<Format, T>,
                                {p.weights, work.expert});
  epilogue.prefetch(begin, end, threadIdx.x);
  if (threadIdx.x < count) rows.set(threadIdx.x, p, slot, work);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int down = warp & (tile.rows / kWarpTileRows - 1), across = warp >> (tile.log_rows - 5);
  const TokenLoader<Format> tokens(p, schedule, count);
  const WarpTile own = weights.warp_tile(down, across, tokens.warp_tile_offset(across));
  __syncthreads();
  if (x_pending) grid_dependency_wait();

#pragma unroll 1
  for (int i = 0, k = 0, first = begin; i < stages - 1; ++i) {
    if (first < end) {
      if (i >= ahead) weights.load_next(pipeline + i * stage_bytes);
      tokens.load(pipeline + i * stage_bytes, k, rows);
    }
    commit_copies();
    k += schedule.stage_k;
    if (k >= p.weights.k) k = 0, first += tile.span;
  }

  uint32_t stage = pipeline, previous = pipeline_end - stage_bytes;
#pragma unroll 1
  for (int first = begin; first < end; first += tile.span) {
    float sum[2][TokenTiles][4] = {};
    int k_left = p.weights.k;
#pragma unroll 1
    do {
      stages > 2 ? wait_for_copies<kMaxStages - 2>(stages - 2) : wait_for_all_copies();
      __syncthreads();
      if (weights.first < end) {
        tokens.load(previous, weights.k, rows);
        weights.load_next(previous);
      }
      commit_copies();
      if (across * skinny_stage::warp_tile_k(Format::kBits) < k_left) {
        with_token_tiles<TokenTiles>(
            count, [&]<int N>() { Format::template multiply<T, N, 64>(sum, own.in(stage)); });
      }
      previous = stage;
      stage = stage + stage_bytes == pipeline_end ? pipeline : stage + stage_bytes;
      k_left -= schedule.stage_k;
    } while (k_left > 0);

    // The sums borrow the stage just used, which is refilled only after the next barrier above.
    float* sums = reinterpret_cast<float*>(memory + (previous - pipeline));
    __syncthreads();
    deposit(sum, sums, tile, count, down, across);
    __syncthreads();
    epilogue.write<kThreads>(sums, epilogue.column(first, threadIdx.x), rows);
  }
}

template <class Format, class T, int TokenTiles>
__global__ void __launch_bounds__(skinny_stage::kThreads,
                                  skinny_stage::blocks_on_sm(Format::kSpec, 8 * TokenTiles))
    skinny_gemm(const __grid_constant__ SkinnySchedule schedule,
                const __grid_constant__ SkinnyGemm p) {
  extern __shared__ __align__(128) uint8_t memory[];
  __shared__ WorkFinder::Shared finder;
  __shared__ GroupRows rows;

  const bool x_pending =
      p.start == SkinnyGemm::Start::kPdlKnowingRows && blockIdx.x < schedule.first_wave;
  const WorkFinder work_finder(p, schedule, blockIdx.x);
  if (!x_pending) grid_dependency_wait();
  const Work work = work_finder.find<TokenTiles == 1>(finder, memory);
  launch_dependents();

  const int range = schedule.tiles_per_block * schedule.tile.span;
  const int begin = work.row_block * range, end = min(begin + range, schedule.tile.part_rows);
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
    grid_dependency_wait();
  }
  if (TokenTiles == 1 && p.source == RowSource::kSumToken)
    sum_if_last<skinny_stage::kThreads>({p, 0}, work.row_block, begin, end, threadIdx.x);
}

// A format's kernels: both activation types, for one tile of tokens and for several. One compiled
// kernel serves every tile height, and each height has a name of its own.
template <WeightFormat Format>
struct RegisterPortableSkinny {
  RegisterPortableSkinny() {
    // Wide scales apply to FP32 sums, which leaves registers for fewer tiles.
    constexpr int kMax = Format::kWideScales ? 2 : 4;
    list<__nv_bfloat16, 1>(), list<__nv_bfloat16, kMax>(), list<__half, 1>(), list<__half, kMax>();
  }

  template <class T, int TokenTiles>
  static void add(const SkinnyKernel& kernel, const SkinnyGemm& p, const SkinnySchedule& s,
                  Plan& plan) {
    plan.add(kernel.name.c_str(), skinny_gemm<Format, T, TokenTiles>,
             {.blocks = s.groups * s.row_blocks.value,
              .threads = skinny_stage::kThreads,
              .shared_bytes = s.shared_bytes,
              .pdl = p.start != SkinnyGemm::Start::kInOrder},
             s, p);
  }

  template <class T, int TokenTiles>
  static void list() {
    for (int rows = 32; rows <= 128; rows *= 2) {
      int tokens = 8 * TokenTiles;
      while (!skinny_stage::fits(Format::kSpec, rows, tokens)) tokens -= 8;
      if (tokens <= (TokenTiles > 1 ? 8 : 0)) continue;
      const std::string name =
          kernel_name("skinny_portable", Format::kTransposed ? "transposed" : Format::kSpec.name,
                      kDTypeOf<T>, concat(tokens, "x", rows));
      Register<SkinnyKernel>{{{name, Arch::kAny, tokens, rows},
                              kDTypeOf<T>,
                              Format::kSpec,
                              !Format::kTransposed,
                              add<T, TokenTiles>}};
    }
  }
};

}  // namespace gmg
