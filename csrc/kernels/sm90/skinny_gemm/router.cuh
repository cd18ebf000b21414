// With a few tokens, each block routes all of them itself, which spares a kernel. Every block
// arrives at the same groups in the same order.
#pragma once

#include "kernels/sm90/skinny_gemm/block.cuh"

namespace gmg::sm90::skinny {

template <class Format>
struct Router : Block<Format> {
  using B = Block<Format>;
  using B::s, B::p, B::header, B::pipeline, B::kWarpgroup;
  static constexpr int kSlots = B::kRoutedSlots;
  static_assert(4 * kSlots == 2 * kWarpgroup && kSlots == 2 * 32);

  const int top_k = p.slots.rule.top_k, slots = p.slots.tokens * top_k;

  // By the first eight warps, one for each token, which borrow the pipeline. The other roles have
  // reached their loops by then.
  __device__ __forceinline__ void route() const {
    const int token = threadIdx.x / 32;
    grid_dependency_wait();
    if (token < (B::pair ? p.slots.tokens : 1)) {
      const Choice choice =
          route_token(p.slots, token, pipeline + token * p.slots.rule.selection_bytes(),
                      p.weight_on_input || fills_table(p));
      if (lane_id() < (p.slots.tokens > 1 ? top_k : p.slots.places()))
        header.choices[token * top_k + lane_id()] = choice;
      fence_proxy_async();
    }
    if (B::pair) sync_threads<2 * kWarpgroup>(), sort();
    meet();
  }

  // By those warps and the two scheduler warps, which may then read the routing.
  __device__ __forceinline__ static void meet() { __barrier_sync_count(2, 2 * kWarpgroup + 64); }

  // Four threads find a slot's place in the order of experts, by counting.
  __device__ __forceinline__ void sort() const {
    const int slot = threadIdx.x / 4;
    const int expert = slot < slots ? header.choices[slot].expert : -1;
    // A byte each: the slots with a lower expert, with the same, and with the same but earlier.
    uint32_t counts = 0;
#pragma unroll
    for (int other = threadIdx.x % 4, i = 0; i < kSlots / 4; ++i, other += 4) {
      const int theirs = other < slots ? header.choices[other].expert : INT32_MAX;
      counts += theirs < expert ? 1 : theirs > expert ? 0 : other < slot ? 0x10100 : 0x100;
    }
    counts += __shfl_xor_sync(~0u, counts, 1), counts += __shfl_xor_sync(~0u, counts, 2);
    if (threadIdx.x % 4 > 0) return;
    const int earlier = counts >> 16, place = counts % 256 + earlier;
    const bool leads =
        expert >= 0 && (earlier == 0 || (earlier >= s.group_rows && earlier % s.group_rows == 0));
    header.first_row[slot] = place;
    header.group_rows[slot] = leads ? min(int(counts >> 8 & 255) - earlier, s.group_rows) : 0;
    if (expert >= 0) header.sorted[place] = slot;
  }

  // By the first scheduler warp: lists the slots that lead a group.
  __device__ __forceinline__ void list_groups() const {
    int groups = 0;
#pragma unroll
    for (int slot = lane_id(), i = 0; i < kSlots / 32; ++i, slot += 32) {
      const bool leads = header.group_rows[slot] > 0;
      const uint32_t leaders = __ballot_sync(~0u, leads);
      if (leads) header.leader[groups + __popc(leaders << (31 - lane_id())) - 1] = slot;
      groups += __popc(leaders);
    }
    if (lane_id() == 0) header.groups = groups;
    __syncwarp();
  }

  // With one token each slot is a group, even if it is empty.
  __device__ __forceinline__ Work work_of(int group, int row_block) const {
    if (!B::pair) {
      const int expert = p.source == RowSource::kSumToken ? __ldcg(p.table.expert + group)
                                                          : header.choices[group].expert;
      return {expert, row_block, group, expert >= 0};
    }
    // The shared expert comes first, since its weights are on their way.
    if (p.slots.shared && group-- == 0)
      return {p.slots.local_experts, row_block, slots, p.slots.tokens};
    if (group >= header.groups) return {.row_block = -1};
    const int slot = header.leader[group];
    return {header.choices[slot].expert, row_block, header.first_row[slot],
            header.group_rows[slot]};
  }

  __device__ int slot_of(int row) const {
    return !B::pair || row >= slots ? row : header.sorted[row];
  }
};

}  // namespace gmg::sm90::skinny
