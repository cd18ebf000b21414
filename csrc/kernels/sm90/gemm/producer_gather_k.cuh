// The producer for a weight's gradient, where each k is a sorted row. One operand is
// sorted, and a warp loads it by TMA for the whole cluster. Two warps gather the other's lines.
//
// Another group's lines may hold NaN, so zeros in one operand would not cancel them. Hence a
// group's last stage ends where the group does, and the gather threads zero the lines that it
// repeats. For a group of less than a stage they copy both operands.
#pragma once

#include "kernels/sm90/gemm/gather.cuh"

namespace gmg::sm90::gemm {

template <class S>
struct GatherKProducer : Block<S> {
  using B = Block<S>;
  using B::memory, B::p, B::s, B::params;

  static void describe(Params& params, const Plan& plan) {
    const GemmProblem& p = params.gemm;
    params.w = box_map(plan, matrices_of(p.w.gather ? p.x : p.w), 64 / params.schedule.cluster);
  }

  __device__ static int warps() { return 3; }

  // An operand's part of a tile.
  struct Side {
    int first, boxes;
    uint32_t offset;  // in a stage
  };
  __device__ __forceinline__ static Side side(const Tile& tile, bool w) {
    return w ? Side{tile.n, S::kWeightRows / 64, 0}
             : Side{tile.row, ceil_div(tile.rows, 64), S::kWBytes};
  }

  __device__ static bool is_short(const Tile& tile) {
    return tile.k_end - tile.k_begin < S::kStageK;
  }

  template <int Cluster>
  __device__ __forceinline__ void load_tile(const Tile& tile, PipelineState& at) const {
    const Side own = side(tile, s.shares_w);
    const int boxes = is_short(tile) ? 0 : own.boxes, line = blockIdx.y * 32;
#pragma unroll 1
    for (int k = tile.k_begin; k < tile.k_end; k += S::kStageK, this->advance(at)) {
      memory.empty[at.stage].wait(at.phase ^ 1);
      if (!cute::elect_one_sync()) continue;
      Barrier& full = memory.full[at.stage];
      full.arrive_and_expect_tx(boxes * kBoxBytes);
#pragma unroll 1
      for (int box = 0; box < boxes; ++box) {
        B::template load_for_cluster<Cluster>(
            params.w, full, this->address(at) + own.offset + box * kBoxBytes + line * 128,
            2 * (own.first + 64 * box), min(k, tile.k_end - S::kStageK) + line, 0);
      }
    }
  }

  __device__ __forceinline__ void load() const {
    PipelineState at;
    this->for_each_tile([&](const Tile& tile, uint32_t) {
      this->with_cluster([&]<int Cluster>() { load_tile<Cluster>(tile, at); });
    });
  }

  // A warp copies 32 lines, of which each lane knows one's source, or -1 for zeros.
  __device__ __forceinline__ void copy_lines(const Tile& tile, bool w, int source,
                                             uint32_t stage) const {
    const Side own = side(tile, w);
    const int column = own.first + lane_id() % 8 * 8, end = w ? p.n : tile.row + tile.rows;
    const uint8_t* from = (w ? p.w.data : p.x.data) + 2 * column;
    const uint32_t stride = w ? p.w.k_stride : p.x.k_stride;
    const uint32_t to =
        stage + own.offset +
        swizzled(threadIdx.x % kAssistThreads / 32 * 32 + lane_id() / 8, lane_id() % 8 * 16);
    int lines[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) lines[i] = __shfl_sync(~0u, source, 4 * i + lane_id() / 8);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint8_t* values = indexed(from, max(lines[i], 0), stride);
#pragma unroll
      for (int box = 0; box < S::kTokens / 64; ++box) {
        copy16_if(box < own.boxes && column + 64 * box < end,
                  (to ^ i % 2 * 64) + i * 4 * 128 + box * kBoxBytes, values + 128 * box,
                  lines[i] >= 0);
      }
    }
  }

  // This gather thread's line of the stage at `k`, or -1 for zeros.
  __device__ __forceinline__ static int row_at(const Tile& tile, int k) {
    const int row = min(k, tile.k_end - S::kStageK) + threadIdx.x % kAssistThreads;
    return row >= k ? row : -1;
  }

  // A few stages of a tile, with this gather thread's tokens.
  struct Batch {
    static constexpr int kStages = 6;
    Tile tile;
    int k, tokens[kStages];
  };

  __device__ __forceinline__ void gather(Batch batch, PipelineState& at) const {
    const Tile& tile = batch.tile;
#pragma unroll 1
    for (int i = 0, k = batch.k; i < Batch::kStages && k < tile.k_end;
         ++i, k += S::kStageK, this->advance(at)) {
      memory.empty[at.stage].wait(at.phase ^ 1);
#pragma unroll 1
      for (int sorted = 0; sorted <= is_short(tile); ++sorted)
        copy_lines(tile, s.shares_w == sorted, sorted ? row_at(tile, k) : batch.tokens[0],
                   this->address(at));
      arrive_after_copies(raw(memory.full[at.stage]));
#pragma unroll
      for (int j = 1; j < Batch::kStages; ++j) batch.tokens[j - 1] = batch.tokens[j];
    }
  }

  // A batch's tokens are on their way while the batch before is gathered.
  __device__ __forceinline__ void assist() const {
    const int* tokens = s.shares_w ? p.x.gather : p.w.gather;
    PipelineState at;
    Batch pending{};
    this->for_each_tile([&](const Tile& tile, uint32_t) __attribute__((always_inline)) {
#pragma unroll 1
      for (int k = tile.k_begin, more = true; more;
           more = (k += Batch::kStages * S::kStageK) < tile.k_end) {
        Batch next{tile, k};
#pragma unroll
        for (int i = 0; i < Batch::kStages; ++i) {
          const int row = row_at(tile, k + i * S::kStageK);
          next.tokens[i] = load_token(tokens + row, row >= 0, -1);
        }
        gather(pending, at);
        pending = next;
      }
    });
    gather(pending, at);
    wait_for_all_copies();
  }
};

template <class Shape>
struct Stage<GatherKProducer, Shape> : Shape {
  static constexpr Producer kProducer = Producer::kGatherK;
  static constexpr Major kWMajor = Major::kRows, kXMajor = Major::kRows;
  // The TMA warp cannot trail as GatherProducer's does: many tiles in a row may have no stage.
  static constexpr bool kGathers = true, kNeedsFence = true;
  static constexpr int kKAlignment = 1, kArrivals = 1 + kAssistThreads, kLandings = kAssistThreads;
  static constexpr int kConsumerRegisters = 224, kProducerRegisters = 56;
};

}  // namespace gmg::sm90::gemm
