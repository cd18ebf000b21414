// The two warps that take work tiles and look up their rows.
#pragma once

#include "kernels/sm90/skinny_gemm/router.cuh"

namespace gmg::sm90::skinny {

template <class Format>
struct TileScheduler : Block<Format> {
  using B = Block<Format>;
  using B::s, B::p, B::w, B::header, B::kWorkSlots, typename B::Rows;

  __device__ int take_number() const {
    const bool down = p.activation.is_none();
    return atomicAdd(p.table.counters + counter::kNextTile + down, 1) + 1;
  }

  // A work tile past the last real group has the row block -1.
  __device__ __forceinline__ Work work_at(unsigned index) const {
    if (index >= s.groups * s.row_blocks.value) return {.row_block = -1};
    if (p.source != RowSource::kTable) {
      const int group = s.row_blocks.divide(index);
      return Router<Format>{*this}.work_of(group, index - group * s.row_blocks.value);
    }
    Work work = WorkFinder(p, s, index).in_table();
    if (work.count == 0) work.row_block = -1;
    return work;
  }

  // How many ranges of tiles the real groups have.
  __device__ __forceinline__ int ranges() const {
    const int groups = p.source == RowSource::kTable ? __ldcg(p.table.counters + counter::kGroups)
                                                     : header.groups + p.slots.shared;
    return groups * s.row_blocks.value;
  }

  // By one thread. A block draws work tiles from an atomic counter, one ahead of its TMA warp: SMs
  // differ in the bandwidth that they get, and equal shares would end up to a fifth apart. It goes
  // on to the down projection only once all of gate and up's are taken, so it never waits for a
  // block that is not running.
  __device__ __forceinline__ void hand_out_work(Progress& progress) const {
    const bool fixed = this->one_token();
    // From this number on, each stands for a part of a range.
    const uint32_t whole = s.cut_ranges == 0 ? INT32_MAX : max(ranges() - s.cut_ranges, 0);
    uint32_t drawn = fixed ? blockIdx.x : B::number == 0 ? header.first_number : take_number();
#pragma unroll 1
    for (;; drawn = fixed ? INT32_MAX : take_number()) {
      int skipped = 0, tiles = s.tiles_per_block;
      if (drawn >= whole && !fixed) {
        const uint32_t parts = ceil_div(uint32_t(tiles), uint32_t(s.part_tiles));
        skipped = (drawn - whole) % parts * s.part_tiles, drawn = whole + (drawn - whole) / parts;
        tiles = min(s.part_tiles, tiles - skipped);
      }
      const Work work = work_at(drawn);
      const int begin = (work.row_block * s.tiles_per_block + skipped) * B::tile.span;
      if (begin >= B::tile.part_rows && skipped > 0) continue;  // the last range may be shorter
      const uint32_t slot = progress.work_tiles++ % kWorkSlots;
      header.work_tiles[slot] = work;
      header.ranges[slot] = {begin, min(begin + tiles * B::tile.span, B::tile.part_rows)};
      header.work_ready[slot].arrive();
      if (work.row_block < 0) return;
      if (!fixed) header.work_started.wait(progress.handed_out++ % 2);
    }
  }

  // By the first scheduler warp.
  __device__ __forceinline__ void start_handing_out() const {
    const bool routes = p.source == RowSource::kRouteToken;
    if (!this->one_token()) {
      if (routes) grid_dependency_wait();  // which sets the counters
      if (lane_id() == 0) header.first_number = take_number();
      __syncwarp();
    }
    if (routes) {
      Router<Format>::meet();
      if (B::pair) Router<Format>{*this}.list_groups();
    } else if (p.source == RowSource::kTable && p.start != SkinnyGemm::Start::kPdlKnowingRows) {
      if (this->warms_up()) header.empty[B::kMaxStages].wait(0);
      grid_dependency_wait();
    }
  }

  // By the other warp. The next kernel may read the table as soon as it starts.
  __device__ __forceinline__ void start_looking_up() const {
    if (p.start != SkinnyGemm::Start::kPdlKnowingRows) grid_dependency_wait();
    if (p.source == RowSource::kRouteToken) Router<Format>::meet();
    if (fills_table(p)) fill_table(p, header.choices);
    launch_dependents();
  }

  // Until each epilogue warp has stored its share of each tile of the group's activations.
  __device__ __forceinline__ void await_activations(const Work& work) const {
    const SkinnyTile& up = B::common.tile;
    const int last = B::kWarpgroup / 32 * ceil_div(uint32_t(up.part_rows), uint32_t(up.span)) - 1;
    while (load_and_acquire(this->stored_tiles(work)) != last) continue;
  }

  // Looks up what the gather threads and epilogue warps need of each work tile, so that they never
  // wait for memory.
  __device__ __forceinline__ void look_up_rows(Progress& progress) const {
    this->for_each_work_tile(progress, [&](const Work& work, int begin, int end, uint32_t i) {
      Rows& rows = header.rows[i % kWorkSlots];
      if (work.count > 0) {
        const SkinnyEpilogue::PartScales scales(w, work.expert);
        if (lane_id() < work.count) {
          const bool in_table = p.source == RowSource::kTable;
          const int row = work.first + lane_id();
          const int slot =
              in_table ? __ldcg(p.table.sorted + row) : Router<Format>{*this}.slot_of(row);
          rows.group.set(lane_id(), p, slot,
                         {.weight = p.source != RowSource::kRouteToken
                                        ? 1.f
                                        : header.choices[slot % B::kRoutedSlots].weight});
        }
        if (lane_id() == 0) rows.scales = scales;
        if (B::number > 0) await_activations(work);
      }
      warp_arrive(header.rows_ready[i % kWorkSlots]);
    });
    // The slot that marked the end keeps step with the others.
    warp_arrive(header.rows_ready[(progress.work_tiles - 1) % kWorkSlots]);
  }
};

}  // namespace gmg::sm90::skinny
