// How a block of the expert GEMM finds its expert, its rows and its weight rows.
#pragma once

#include <cub/block/block_scan.cuh>

#include "core/expert_gemm.h"
#include "device/launch.cuh"
#include "portable/select.cuh"
#include "schedule/expert_schedule.h"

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
  float factor[32];
};

class WorkFinder {
 public:
  using Scan = cub::BlockScan<int64_t, expert_stage::kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  struct Shared {
    Scan::TempStorage scan;
    Group group;
    Choice choice;
  };

  // `memory` is the ring's, which is not yet in use.
  __device__ __forceinline__ WorkFinder(const ExpertGemm& p, const ExpertSchedule& schedule,
                                        Shared& shared, void* memory)
      : p(p),
        schedule(schedule),
        shared(shared),
        memory(memory),
        group(schedule.row_blocks.divide(blockIdx.x)),
        row_block(blockIdx.x - group * schedule.row_blocks.value) {}

  // By the whole block. The table is read past L1, since its writer may still be running.
  template <bool TakesOneToken>
  __device__ __forceinline__ Work find() const {
    if constexpr (TakesOneToken) {
      if (p.source == RowSource::kRouteToken) return of_slot(route());
      if (p.source == RowSource::kSumToken) return of_slot({__ldcg(p.table.expert + group), 1.f});
    }
    switch (p.source) {
      case RowSource::kTable:
        return within(
            bit_cast<Group>(__ldcg(reinterpret_cast<const int4*>(p.table.groups + group))));
      case RowSource::kPaddedCounts:
        return padded();
      default:
        return counted();
    }
  }

 private:
  // An expert's groups take turns within a row block, so that they meet its weights in L2.
  __device__ __forceinline__ Work within(const Group& of) const {
    const int size = schedule.group_rows;
    if (of.rows <= size) return {of.expert, row_block, of.first, of.rows};
    const unsigned groups = ceil_div(of.rows, size),
                   turn = of.index * schedule.row_blocks.value + row_block;
    const int done = turn % groups * size;
    return {of.expert, static_cast<int>(turn / groups), of.first + done, min(size, of.rows - done)};
  }

  __device__ __forceinline__ Work of_slot(const Choice& choice) const {
    return {choice.expert, row_block, group, choice.expert >= 0, 0, choice.weight};
  }

  // The block that fills the table does so before it lets the down projection start.
  __device__ __forceinline__ Choice route() const {
    const int top_k = p.slots.rule.top_k, lane = threadIdx.x;
    const bool fills_table = group == top_k - 1 && row_block == 0;
    if (lane < 32) {
      const Choice choice = route_token(p.slots, 0, memory, p.weight_on_input ? top_k : group + 1);
      if (lane == group) shared.choice = choice;
      if (fills_table && lane < top_k) {
        p.table.expert[lane] = choice.expert, p.table.weight[lane] = choice.weight;
        __threadfence();
      }
    } else if (fills_table) {
      for (int i = lane - 32; i < ceil_div(p.weights.k, expert_stage::kSliceRows);
           i += blockDim.x - 32) {
        p.table.arrivals[i] = 0;
      }
    }
    __syncthreads();
    return shared.choice;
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
    return work;
  }

  // Each thread sums a run of counts. The rows past the last expert's count as one more expert's.
  __device__ __forceinline__ Work counted() const {
    const int experts = p.weights.experts, run = ceil_div(experts + 1, expert_stage::kThreads);
    const int begin = threadIdx.x * run, end = min(begin + run, experts + 1);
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

  const ExpertGemm& p;
  const ExpertSchedule& schedule;
  Shared& shared;
  void* memory;
  const int group, row_block;
};

}  // namespace gmg
