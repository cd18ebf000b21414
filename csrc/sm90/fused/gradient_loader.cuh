// Filling the ring for a weight's gradient, where each k is a sorted row. One operand is sorted, and
// a warp loads it by TMA for the whole cluster. Two warps gather the other's lines.
//
// Another group's lines may hold NaN, so zeros in one operand would not cancel them. Hence a group's
// last stage ends where the group does, and the gatherers zero the lines that it repeats. For a
// group of less than a stage they copy both operands.
#pragma once

#include "sm90/fused/block.cuh"

namespace gmg::sm90::fused {

template <class S>
struct GradientLoader : Block<S> {
  using B = Block<S>;
  using B::memory, B::p, B::s, B::params, typename B::Position;

  // An operand's part of a tile.
  struct Side {
    int first, boxes;
    uint32_t offset;  // in a stage
  };
  __device__ __forceinline__ static Side side(const Tile& tile, bool w) {
    return w ? Side{tile.n, S::kWeightRows / 64, 0} : Side{tile.row, ceil_div(tile.rows, 64), S::kWBytes};
  }

  __device__ static bool is_short(const Tile& tile) { return tile.k_end - tile.k_begin < S::kStageK; }

  __device__ __forceinline__ void load_stages() const {
    Position at;
    this->for_each_tile([&](const Tile& tile, uint32_t) {
      const Side own = side(tile, s.shares_w);
      const int boxes = is_short(tile) || s.lab & 16 ? 0 : own.boxes, line = blockIdx.y * 32;
#pragma unroll 1
      for (int k = tile.k_begin; k < tile.k_end; k += S::kStageK, this->advance(at)) {
        memory.empty[at.stage].wait(at.phase ^ 1);
        if (!cute::elect_one_sync()) continue;
        Barrier& full = memory.full[at.stage];
        full.arrive_and_expect_tx(boxes * kBoxBytes);
#pragma unroll 1
        for (int box = 0; box < boxes; ++box) {
          this->load_for_cluster(params.w, full, this->address(at) + own.offset + box * kBoxBytes + line * 128,
                                 2 * (own.first + 64 * box), min(k, tile.k_end - S::kStageK) + line, 0);
        }
      }
    });
  }

  // A warp copies 32 lines, of which each lane knows one's source, or -1 for zeros.
  __device__ __forceinline__ void copy_lines(const Tile& tile, bool w, int source, uint32_t stage) const {
    const Side own = side(tile, w);
    const int column = own.first + lane_id() % 8 * 8, end = w ? p.n : tile.row + tile.rows;
    const uint8_t* from = (w ? p.w.data : p.x.data) + 2 * column;
    const uint32_t stride = w ? p.w.k_stride : p.x.k_stride;
    const uint32_t to = stage + own.offset + swizzled(threadIdx.x % kGatherers / 32 * 32 + lane_id() / 8, lane_id() % 8 * 16);
    int lines[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) lines[i] = __shfl_sync(~0u, source, 4 * i + lane_id() / 8);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint8_t* values = indexed(from, max(lines[i], 0), stride);
#pragma unroll
      for (int box = 0; box < S::kTokens / 64; ++box) {
        copy16_if(box < own.boxes && column + 64 * box < end, (to ^ i % 2 * 64) + i * 4 * 128 + box * kBoxBytes,
                  values + 128 * box, lines[i] >= 0);
      }
    }
  }

  __device__ __forceinline__ void gather_stages() const {
    Position at;
    this->for_each_tile([&](const Tile& tile, uint32_t) {
      const auto row_at = [&](int k) {
        const int row = min(k, tile.k_end - S::kStageK) + threadIdx.x % kGatherers;
        return row >= k ? row : -1;
      };
      const auto token_at = [&](int k) { return row_at(k) < 0 ? -1 : __ldcg(fusion_of(*this).token + row_at(k)); };
      int next = token_at(tile.k_begin);
#pragma unroll 1
      for (int k = tile.k_begin; k < tile.k_end; k += S::kStageK, this->advance(at)) {
        const int token = next;
        next = token_at(k + S::kStageK);
        memory.empty[at.stage].wait(at.phase ^ 1);
#pragma unroll 1
        for (int sorted = 0; sorted <= is_short(tile) && !(s.lab & 4); ++sorted)
          copy_lines(tile, s.shares_w == sorted, sorted ? row_at(k) : token, this->address(at));
        arrive_after_copies(raw(memory.full[at.stage]));
      }
    });
    wait_for_all_copies();
  }
};

}  // namespace gmg::sm90::fused
