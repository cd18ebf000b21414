// The two warps that take items and look up their rows.
#pragma once

#include "sm90/layer/router.cuh"

namespace gmg::sm90::layer {

template <class Format>
struct Clerks : Block<Format> {
  using B = Block<Format>;
  using B::s, B::p, B::w, B::header, B::kItemSlots, typename B::Rows;

  __device__ int take_ticket() const {
    const bool down = p.activation.kind == Activation::Kind::kNone;
    return atomicAdd(p.table.counters + counter::kTickets + down, 1) + 1;
  }

  // An item past the last real group has the row block -1.
  __device__ __forceinline__ Work item_at(unsigned index) const {
    if (index >= s.groups * s.row_blocks.value) return {.row_block = -1};
    if (p.source != RowSource::kTable) {
      const int group = s.row_blocks.divide(index);
      return Router<Format>{*this}.work_of(group, index - group * s.row_blocks.value);
    }
    Work work = WorkFinder(p, s, index).in_table();
    if (work.count == 0) work.row_block = -1;
    return work;
  }

  // By one thread. A block takes items by ticket, one ahead of its loader: SMs differ in the
  // bandwidth that they get, and equal shares would end up to a fifth apart. It goes on to the down
  // projection only once gate and up's tickets are gone, so it never waits for a block that is not
  // running.
  __device__ __forceinline__ void deal_items(Progress& progress) const {
    const bool fixed = this->one_token();
    int ticket = fixed ? blockIdx.x : B::number == 0 ? header.first_ticket : take_ticket();
#pragma unroll 1
    for (;; ticket = fixed ? INT32_MAX : take_ticket()) {
      const Work work = item_at(ticket);
      const uint32_t slot = progress.items++ % kItemSlots;
      header.items[slot] = work;
      header.item_ready[slot].arrive();
      if (work.row_block < 0) return;
      if (!fixed) header.item_started.wait(progress.dealt++ % 2);
    }
  }

  // By the dealing warp.
  __device__ __forceinline__ void start_dealing() const {
    const bool routes = p.source == RowSource::kRouteToken;
    if (!this->one_token()) {
      if (routes) wait_for_previous_kernel();  // which sets the counters
      if (lane_id() == 0) header.first_ticket = take_ticket();
      __syncwarp();
    }
    if (routes) {
      Router<Format>::meet();
      if (B::pair) Router<Format>{*this}.list_groups();
    } else if (p.source == RowSource::kTable && p.start != ExpertGemm::Start::kEarlyKnowingRows) {
      if (this->rehearses()) header.empty[B::kMostStages].wait(0);
      wait_for_previous_kernel();
    }
  }

  // By the other warp. The next kernel may read the table as soon as it starts.
  __device__ __forceinline__ void start_looking_up() const {
    if (p.start != ExpertGemm::Start::kEarlyKnowingRows) wait_for_previous_kernel();
    if (p.source == RowSource::kRouteToken) Router<Format>::meet();
    if (fills_table(p)) fill_table(p, header.choices);
    allow_next_kernel();
  }

  // Until each finishing warp has stored its share of each tile of the group's activations.
  __device__ __forceinline__ void await_activations(const Work& work) const {
    const ExpertTile& up = B::common.tile;
    const int last = B::kTeam / 32 * ceil_div(uint32_t(up.part_rows), uint32_t(up.span)) - 1;
    while (load_and_acquire(this->stored_tiles(work)) != last) continue;
  }

  // Looks up what the gatherers and finishers need of each item, so that they never wait for
  // memory.
  __device__ __forceinline__ void look_up_rows(Progress& progress) const {
    this->for_each_item(progress, [&](const Work& work, int begin, int end, uint32_t i) {
      Rows& rows = header.rows[i % kItemSlots];
      if (work.count > 0) {
        const ExpertEpilogue::PartScales scales(w, work.expert);
        if (lane_id() < work.count) {
          const bool in_table = p.source == RowSource::kTable;
          const int row = work.first + lane_id();
          const int slot =
              in_table ? __ldcg(p.table.sorted + row) : Router<Format>{*this}.slot_of(row);
          rows.group.set(
              lane_id(), p, slot,
              {.weight = p.source != RowSource::kRouteToken ? 1.f : header.choices[slot].weight});
        }
        if (lane_id() == 0) rows.scales = scales;
        if (B::number > 0) await_activations(work);
      }
      warp_arrive(header.rows_ready[i % kItemSlots]);
    });
    // The slot that marked the end keeps step with the others.
    warp_arrive(header.rows_ready[(progress.items - 1) % kItemSlots]);
  }
};

}  // namespace gmg::sm90::layer
