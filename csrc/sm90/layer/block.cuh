// What the roles in a block of the layer's GEMM kernel share: its memory and its items.
#pragma once

#include <cuda.h>

#include "device/sync.cuh"
#include "formats/slice.cuh"
#include "parts/expert_epilogue.cuh"
#include "sm90/pipeline.cuh"

namespace gmg::sm90::layer {

// One GEMM.
struct Phase {
  ExpertSchedule schedule;
  ExpertGemm gemm;
  CUtensorMap weights, scales;
};

struct Params {
  Phase phases[2];  // a launch for one token's gate and up also has down, to prefetch for it
};

// One role's position in the ring.
struct Position {
  uint32_t stage = 0, phase = 0;
};

// What a role keeps from one GEMM to the next.
struct Progress {
  Position at;
  // `items` includes each GEMM's end, and `dealt` does not.
  uint32_t items = 0, tiles = 0, dealt = 0;
};

template <class Format>
struct Block {
  static constexpr WeightFormat kFormat = Format::kFormat;
  static constexpr int kSliceK = expert_stage::slice_k(kFormat),
                       kPerScale = values_per_scale(kFormat);
  static constexpr int kWeightBytes = expert_stage::persistent::kWeightBytes;
  static constexpr int kMostStages = expert_stage::persistent::kMostStages;
  static constexpr int kRoutedSlots = expert_stage::persistent::kMostRoutedSlots;
  static constexpr int kTeam = 128, kTokenTiles = 4;
  static constexpr bool kHasScales = kFormat != WeightFormat::kDense;

  // The rings keep the roles within this many items of each other, so a slot needs no release.
  static constexpr int kItemSlots = 16;
  static_assert(kItemSlots >= kMostStages + 9);

  struct Rows {
    GroupRows group;
    ExpertEpilogue::PartScales scales;
  };

  struct Header {
    // The last of each of these four is a spare.
    Barrier full[kMostStages + 1], empty[kMostStages + 1], sums_full[3], sums_empty[3];
    Barrier item_ready[kItemSlots], rows_ready[kItemSlots], item_started;
    Work items[kItemSlots];
    Rows rows[kItemSlots];
    // Of a block that routes: by slot, by row and by group.
    Choice choices[kRoutedSlots];
    uint8_t first_row[kRoutedSlots], group_rows[kRoutedSlots], sorted[kRoutedSlots],
        leader[kRoutedSlots];
    int groups, first_ticket;
  };
  static_assert(sizeof(Header) <= expert_stage::persistent::kHeaderBytes);

  const Params& all;
  uint8_t* memory;
  const bool pair;   // whether the launch runs both GEMMs
  const int number;  // of the GEMM
  const Phase& params = all.phases[number];
  // The ring is the same in both GEMMs, and constants at a fixed place are the quickest to read.
  const ExpertSchedule &s = params.schedule, &common = all.phases[0].schedule;
  const ExpertTile& tile = s.tile;
  const ExpertGemm& p = params.gemm;
  const Weights& w = p.weights;
  Header& header = *reinterpret_cast<Header*>(memory);
  uint8_t* const ring = memory + expert_stage::persistent::kHeaderBytes;

  // Then each slot is a group, and each block has one item.
  __device__ bool one_token() const { return !pair && p.source != RowSource::kTable; }

  // See Multiplier::run.
  __device__ bool rehearses() const {
    return p.start == ExpertGemm::Start::kEarly && p.source == RowSource::kTable;
  }

  // Whether gate and up's tiles are counted, for the down projection in the same kernel.
  __device__ bool feeds_next() const { return pair && number == 0; }
  __device__ int* stored_tiles(const Work& work) const {
    return all.phases[0].gemm.table.counters + counter::kTiles + work.first;
  }

  __device__ void advance(Position& at) const {
    if (++at.stage == common.stages) at.stage = 0, at.phase ^= 1;
  }
  __device__ uint32_t address(const Position& at) const {
    return cute::cast_smem_ptr_to_uint(ring) + at.stage * common.stage_bytes;
  }
  __device__ float* sums(int team) const {
    return reinterpret_cast<float*>(ring + common.stages * common.stage_bytes +
                                    team * common.sums_bytes);
  }

  // Item i, and its rows of the weights. Past a GEMM's last item `begin` is negative.
  __device__ __forceinline__ const Work& await_item(uint32_t i, int& begin, int& end) const {
    header.item_ready[i % kItemSlots].wait(i / kItemSlots % 2);
    const Work& work = header.items[i % kItemSlots];
    const int run = s.tiles_per_block * tile.span;
    begin = __shfl_sync(~0u, work.row_block, 0) * run, end = min(begin + run, tile.part_rows);
    return work;
  }

  __device__ __forceinline__ const Rows& await_rows(uint32_t i) const {
    header.rows_ready[i % kItemSlots].wait(i / kItemSlots % 2);
    return header.rows[i % kItemSlots];
  }

  // Calls visit(work, begin, end, i) with each of this GEMM's items, empty ones included.
  template <class Visit>
  __device__ __forceinline__ void for_each_item(Progress& progress, Visit visit) const {
#pragma unroll 1
    while (true) {
      const uint32_t i = progress.items++;
      int begin, end;
      const Work& work = await_item(i, begin, end);
      if (begin < 0) return;
      visit(work, begin, end, i);
    }
  }
};

}  // namespace gmg::sm90::layer
