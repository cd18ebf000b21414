// What the roles in a block of the layer's GEMM kernel share: its memory and its items.
#pragma once

#include <cuda.h>

#include "formats/slice.cuh"
#include "portable/expert_epilogue.cuh"
#include "sm90/pipeline.cuh"

namespace gmg::sm90::layer {

struct Params {
  ExpertSchedule schedule;
  ExpertGemm gemm;
  CUtensorMap weights, scales;
};

// One role's position in the ring.
struct Position {
  uint32_t stage = 0, phase = 0;
};

template <class Format>
struct Block {
  static constexpr WeightFormat kFormat = Format::kFormat;
  static constexpr int kSliceK = expert_stage::slice_k(kFormat),
                       kPerScale = values_per_scale(kFormat);
  static constexpr int kWeightBytes = expert_stage::persistent::kWeightBytes;
  static constexpr int kMostStages = expert_stage::persistent::kMostStages;
  static constexpr int kTeam = 128, kTokenTiles = 4;
  static constexpr bool kHasScales = kFormat != WeightFormat::kDense;

  // The rings keep the roles within this many items of each other, so a slot needs no release.
  static constexpr int kItemSlots = 16;
  static_assert(kItemSlots >= kMostStages + 8);

  struct Rows {
    GroupRows group;
    ExpertEpilogue::PartScales scales;
  };

  struct Header {
    // The last of each of these four is a spare.
    Barrier full[kMostStages + 1], empty[kMostStages + 1], sums_full[3], sums_empty[3];
    Barrier item_ready[kItemSlots], rows_ready[kItemSlots], item_started;
    Work items[kItemSlots];
    Choice choices[kMostTopK];
    Rows rows[kItemSlots];
    Work next;  // this block's first item in the next GEMM
  };
  static_assert(sizeof(Header) <= expert_stage::persistent::kHeaderBytes);

  const Params& params;
  uint8_t* memory;
  const ExpertSchedule& s = params.schedule;
  const ExpertTile& tile = s.tile;
  const ExpertGemm& p = params.gemm;
  const Weights& w = p.weights;
  Header& header = *reinterpret_cast<Header*>(memory);
  uint8_t* const ring = memory + expert_stage::persistent::kHeaderBytes;

  __device__ void advance(Position& at) const {
    if (++at.stage == s.stages) at.stage = 0, at.phase ^= 1;
  }
  __device__ uint32_t address(const Position& at) const {
    return cute::cast_smem_ptr_to_uint(ring) + at.stage * s.stage_bytes;
  }
  __device__ float* sums(int team) const {
    return reinterpret_cast<float*>(ring + s.stages * s.stage_bytes + team * s.sums_bytes);
  }

  // Item i, and its rows of the weights. Past the last item `begin` is negative.
  __device__ __forceinline__ const Work& await_item(uint32_t i, int& begin, int& end) const {
    header.item_ready[i % kItemSlots].wait(i / kItemSlots % 2);
    asm volatile("" ::: "memory");
    const Work& work = header.items[i % kItemSlots];
    const int run = s.tiles_per_block * tile.span;
    begin = __shfl_sync(~0u, work.row_block, 0) * run, end = min(begin + run, tile.part_rows);
    return work;
  }

  __device__ __forceinline__ const Rows& await_rows(uint32_t i) const {
    header.rows_ready[i % kItemSlots].wait(i / kItemSlots % 2);
    asm volatile("" ::: "memory");
    return header.rows[i % kItemSlots];
  }

  // Calls visit(work, begin, end, i) with each item, empty ones included.
  template <class Visit>
  __device__ __forceinline__ void for_each_item(Visit visit) const {
#pragma unroll 1
    for (uint32_t i = 0;; ++i) {
      int begin, end;
      const Work& work = await_item(i, begin, end);
      if (begin < 0) return;
      visit(work, begin, end, i);
    }
  }
};

}  // namespace gmg::sm90::layer
