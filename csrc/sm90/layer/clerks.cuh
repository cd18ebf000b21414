// The two warps that take items and look up their rows.
#pragma once

#include "sm90/layer/block.cuh"

namespace gmg::sm90::layer {

template <class Format>
struct Clerks : Block<Format> {
  using B = Block<Format>;
  using B::s, B::p, B::w, B::header, B::kItemSlots, typename B::Rows;

  // An item past the last real group has the row block -1.
  __device__ __forceinline__ Work item_at(const Divisor& row_blocks, unsigned index) const {
    if (index >= s.groups * row_blocks.value) return {.row_block = -1};
    Work work = WorkFinder(p, s, row_blocks, index).find_in_layer(header.choices);
    if (p.source == RowSource::kTable && work.count == 0) work.row_block = -1;
    return work;
  }

  // By a whole warp. The second item is the block's first in the next GEMM.
  __device__ __forceinline__ void deal_first_item() const {
    if (lane_id() < 1 + (s.next.values.data != nullptr)) {
      (lane_id() ? header.next : header.items[0]) =
          item_at(lane_id() ? s.next.row_blocks : s.row_blocks, blockIdx.x);
    }
    warp_arrive(header.item_ready[0]);
  }

  // A block takes its later items by ticket, one ahead of its loader: SMs differ in the bandwidth
  // that they get, and equal shares would end up to a fifth apart. With one token there is one item
  // each.
  __device__ __forceinline__ void deal_items() const {
    int* tickets = p.table.counters + (p.activation.kind == Activation::Kind::kNone);
#pragma unroll 1
    for (uint32_t i = 1; header.items[(i - 1) % kItemSlots].row_block >= 0; ++i) {
      Work work{.row_block = -1};
      if (p.source == RowSource::kTable) {
        header.item_started.wait((i - 1) % 2);
        work = item_at(s.row_blocks, gridDim.x + atomicAdd(tickets, 1));
      }
      header.items[i % kItemSlots] = work;
      header.item_ready[i % kItemSlots].arrive();
    }
  }

  // Looks up what the gatherers and finishers need of each item, so that they never wait for
  // memory.
  __device__ __forceinline__ void look_up_rows() const {
    this->for_each_item([&](const Work& work, int begin, int end, uint32_t i) {
      Rows& rows = header.rows[i % kItemSlots];
      if (work.count > 0) {
        const ExpertEpilogue::PartScales scales(w, work.expert);
        if (lane_id() < work.count) {
          rows.group.set(lane_id(), p,
                         p.source == RowSource::kTable
                             ? __ldcg(p.table.sorted + work.first + lane_id())
                             : work.first,
                         work);
        }
        if (lane_id() == 0) rows.scales = scales;
      }
      warp_arrive(header.rows_ready[i % kItemSlots]);
    });
  }
};

}  // namespace gmg::sm90::layer
