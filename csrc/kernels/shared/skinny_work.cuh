// How a block of the skinny GEMM finds its expert, its rows and its weight rows.
#pragma once

#include <cub/block/block_scan.cuh>

#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/select.cuh"
#include "kernels/skinny_gemm.h"
#include "kernels/skinny_schedule.h"

namespace gmg {

struct Work {
  int expert = 0, row_block = 0;
  int first = 0;       // row, or place in the table's sorted slots
  int count = 0;       // rows to compute
  int zero_count = 0;  // rows after those, to fill with zeros
  float weight = 1.f;  // of a single token's slot
};

// The rows of a block's group.
struct GroupRows {
  int x_row[32], out_row[32];
  float factor[32];  // on the row's product

  __device__ __forceinline__ void set(int index, const SkinnyGemm& p, int slot, const Work& work) {
    const bool shared = slot >= p.first_shared_slot;
    x_row[index] = shared ? slot - p.first_shared_slot : p.slots_per_x_row.divide(slot);
    out_row[index] = slot;
    const bool weighted = p.weight_on_input && !p.activation.is_none() && !shared;
    factor[index] = !weighted                       ? 1.f
                    : p.source == RowSource::kTable ? __ldcg(p.table.weight + slot)
                                                    : work.weight;
  }
};

// With kRouteToken, every block routes the layer's tokens, and one of them fills the table.
__device__ __forceinline__ bool fills_table(const SkinnyGemm& p) {
  return p.source == RowSource::kRouteToken && blockIdx.x == 0;
}

// By a whole block.
__device__ __forceinline__ void route_one_token(const SkinnyGemm& p, Choice* choices,
                                                void* memory) {
  if (threadIdx.x < 32)
    choices[threadIdx.x] = route_token(p.slots, 0, memory, p.weight_on_input || fills_table(p));
  __syncthreads();
}

// By one warp, before any thread of its block lets the next kernel start.
__device__ __forceinline__ void fill_table(const SkinnyGemm& p, const Choice* choices) {
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int slot = lane; slot < (p.slots.tokens == 1 ? p.slots.places() : p.slots.routed_slots());
       slot += 32)
    p.table.expert[slot] = choices[slot].expert, p.table.weight[slot] = choices[slot].weight;
  const int sums = p.slots.tokens == 1 ? ceil_div(p.weights.k, skinny_stage::kWarpTileRows) : 0;
#pragma unroll 1
  for (int i = lane; i < sums; i += 32) p.table.counters[counter::kSums + i] = -1;
  __threadfence();
  __syncwarp();
}

class WorkFinder {
 public:
  using Scan = cub::BlockScan<int64_t, skinny_stage::kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  struct Shared {
    Scan::TempStorage scan;
    Group group;
    Choice choices[kMaxTopK];
  };

  // `index` counts row blocks within groups.
  __device__ __forceinline__ WorkFinder(const SkinnyGemm& p, const SkinnySchedule& schedule,
                                        unsigned index)
      : p(p),
        schedule(schedule),
        row_blocks(schedule.row_blocks),
        group(row_blocks.divide(index)),
        row_block(index - group * row_blocks.value) {}

  // By the whole block. `memory` is the pipeline's, which is not yet in use.
  template <bool TakesOneToken>
  __device__ __forceinline__ Work find(Shared& shared, void* memory) const {
    if constexpr (TakesOneToken) {
      if (p.source == RowSource::kRouteToken) route_one_token(p, shared.choices, memory);
      if (fills_table(p)) {
        if (threadIdx.x < 32) fill_table(p, shared.choices);
        __syncthreads();
      }
      if (p.source >= RowSource::kRouteToken)
        return of_slot(p.source == RowSource::kRouteToken ? shared.choices[group] : known_choice());
    }
    if (p.source == RowSource::kTable) return in_table();
    return p.source == RowSource::kPaddedCounts ? padded() : counted(shared);
  }

  // By any thread. The table is read past L1, since its writer may still be running.
  __device__ __forceinline__ Work in_table() const {
    return within(bit_cast<Group>(__ldcg(reinterpret_cast<const int4*>(p.table.groups + group))));
  }

 private:
  __device__ Choice known_choice() const { return {__ldcg(p.table.expert + group), 1.f}; }

  // An expert's groups take turns within a row block, so that they meet its weights in L2.
  __device__ __forceinline__ Work within(const Group& of) const {
    const int size = schedule.group_rows;
    if (of.rows <= size) return {of.expert, row_block, of.first, of.rows};
    const unsigned groups = ceil_div(of.rows, size), turn = of.index * row_blocks.value + row_block;
    const int done = turn % groups * size;
    return {of.expert, static_cast<int>(turn / groups), of.first + done, min(size, of.rows - done)};
  }

  __device__ __forceinline__ Work of_slot(const Choice& choice) const {
    return {choice.expert, row_block, group, choice.expert >= 0, 0, choice.weight};
  }

  __device__ int64_t count_of(int expert) const {
    return min(max(read_integer(p.counts, expert), int64_t{0}), int64_t{p.rows});
  }

  __device__ __forceinline__ Work padded() const {
    const int groups = ceil_div(p.rows, schedule.group_rows), expert = group / groups;
    const int end = expert * p.rows + (p.counts.data ? count_of(expert) : p.rows);
    Work work = within({expert, expert * p.rows, p.rows, group - expert * groups});
    work.zero_count = min(max(work.first + work.count - end, 0), work.count);
    work.count -= work.zero_count;
    if (p.leaves_rest) work.zero_count = 0;
    return work;
  }

  // Each thread sums a range of counts. The rows past the last expert's count as one more expert's.
  __device__ __forceinline__ Work counted(Shared& shared) const {
    const int experts = p.weights.groups, range = ceil_div(experts + 1, skinny_stage::kThreads);
    const int begin = threadIdx.x * range, end = min(begin + range, experts + 1);
    const auto asked = [&](int e) { return e < experts ? count_of(e) : p.rows; };
    if (threadIdx.x == 0) shared.group = {};

    int64_t first_row = 0, first_group = 0;
#pragma unroll 1
    for (int e = begin; e < end; ++e) first_row += asked(e);
    Scan(shared.scan).ExclusiveSum(first_row, first_row);
    const auto for_each_expert = [&](auto visit) {
      int row = min(first_row, int64_t{p.rows});
#pragma unroll 1
      for (int e = begin; e < end; ++e) {
        const int rows = min(asked(e), int64_t{p.rows - row});
        visit(e, row, rows, ceil_div(rows, schedule.group_rows));
        row += rows;
      }
    };
    for_each_expert([&](int, int, int, int groups) { first_group += groups; });
    __syncthreads();
    Scan(shared.scan).ExclusiveSum(first_group, first_group);
    int index = group - first_group;
    for_each_expert([&](int e, int row, int rows, int groups) {
      if (in_range(index, groups)) shared.group = {e, row, rows, index};
      index -= groups;
    });
    __syncthreads();
    Work work = within(shared.group);
    if (work.expert == experts) work.zero_count = work.count, work.count = 0;
    return work;
  }

  const SkinnyGemm& p;
  const SkinnySchedule& schedule;
  const Divisor& row_blocks;
  const int group, row_block;
};

}  // namespace gmg
