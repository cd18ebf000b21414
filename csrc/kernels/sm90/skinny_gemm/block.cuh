// What the roles in a block of the layer's GEMM kernel share: its memory and its work tiles.
#pragma once

#include "kernels/shared/device/sync.cuh"
#include "kernels/shared/epilogue/skinny.cuh"
#include "kernels/shared/formats/warp_tile.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace gmg::sm90::skinny {

// One GEMM.
struct GemmParams {
  SkinnySchedule schedule;
  SkinnyGemm gemm;
  CUtensorMap weights[2], scales[2];  // the second for an appended expert
};

struct Params {
  GemmParams gemms[2];  // a launch for one token's gate and up also has down, to prefetch for it
};

// What a role keeps from one GEMM to the next.
struct Progress {
  PipelineState at;
  // `work_tiles` includes each GEMM's end, and `handed_out` does not.
  uint32_t work_tiles = 0, tiles = 0, handed_out = 0;
};

template <class Format>
struct Block {
  static constexpr int kWarpTileK = skinny_stage::warp_tile_k(Format::kBits),
                       kPerScale = Format::kGroupK;
  static constexpr int kWeightBytes = skinny_stage::persistent::kWeightBytes;
  static constexpr int kMaxStages = skinny_stage::persistent::kMaxStages;
  static constexpr int kRoutedSlots = skinny_stage::persistent::kMaxRoutedSlots;
  static constexpr int kWarpgroup = 128, kTokenTiles = 4;
  static constexpr bool kHasScales = Format::kBits < 16;

  // The pipelines keep the roles within this many work tiles of each other, so a slot needs no
  // release.
  static constexpr int kWorkSlots = 16;
  static_assert(kWorkSlots >= kMaxStages + 9);

  struct Rows {
    GroupRows group;
    SkinnyEpilogue::PartScales scales;
  };

  struct Header {
    // The last of each of these four is a spare.
    Barrier full[kMaxStages + 1], empty[kMaxStages + 1], sums_full[3], sums_empty[3];
    Barrier work_ready[kWorkSlots], rows_ready[kWorkSlots], work_started;
    Work work_tiles[kWorkSlots];
    int2 ranges[kWorkSlots];  // of their rows of the weights
    Rows rows[kWorkSlots];
    // Of a block that routes: by slot, by row and by group.
    Choice choices[kRoutedSlots];
    uint8_t first_row[kRoutedSlots], group_rows[kRoutedSlots], sorted[kRoutedSlots],
        leader[kRoutedSlots];
    int groups, first_number;
  };
  static_assert(sizeof(Header) <= skinny_stage::persistent::kHeaderBytes);

  const Params& all;
  uint8_t* memory;
  const bool pair;   // whether the launch runs both GEMMs
  const int number;  // of the GEMM
  const GemmParams& params = all.gemms[number];
  // The pipeline is the same in both GEMMs, and constants at a fixed place are the quickest to
  // read.
  const SkinnySchedule &s = params.schedule, &common = all.gemms[0].schedule;
  const SkinnyTile& tile = s.tile;
  const SkinnyGemm& p = params.gemm;
  const Operand& w = p.weights;
  Header& header = *reinterpret_cast<Header*>(memory);
  uint8_t* const pipeline = memory + skinny_stage::persistent::kHeaderBytes;

  // Then each slot is a group, and each block has one work tile.
  __device__ bool one_token() const { return !pair && p.source != RowSource::kTable; }

  __device__ bool is_ragged() const { return Format::kRagged && !s.aligned; }
  __device__ int scales_start() const { return Format::kRagged ? s.scales_start : kWeightBytes; }

  // See Consumer::run.
  __device__ bool warms_up() const {
    return p.start == SkinnyGemm::Start::kPdl && p.source == RowSource::kTable;
  }

  // Whether gate and up's tiles are counted, for the down projection in the same kernel.
  __device__ bool feeds_next() const { return pair && number == 0; }
  __device__ int* stored_tiles(const Work& work) const {
    return all.gemms[0].gemm.table.counters + counter::kTiles + work.first;
  }

  __device__ void advance(PipelineState& at) const { at.advance(common.stages); }
  __device__ uint32_t address(const PipelineState& at) const {
    return cute::cast_smem_ptr_to_uint(pipeline) + at.stage * common.stage_bytes;
  }
  __device__ float* sums(int warpgroup) const {
    return reinterpret_cast<float*>(pipeline + common.stages * common.stage_bytes +
                                    warpgroup * common.sums_bytes);
  }

  // Work tile i, and its rows of the weights. Past a GEMM's last work tile `begin` is negative.
  __device__ __forceinline__ const Work& await_work(uint32_t i, int& begin, int& end) const {
    header.work_ready[i % kWorkSlots].wait(i / kWorkSlots % 2);
    const int2 range = header.ranges[i % kWorkSlots];
    begin = __shfl_sync(~0u, range.x, 0), end = __shfl_sync(~0u, range.y, 0);
    return header.work_tiles[i % kWorkSlots];
  }

  __device__ __forceinline__ const Rows& await_rows(uint32_t i) const {
    header.rows_ready[i % kWorkSlots].wait(i / kWorkSlots % 2);
    return header.rows[i % kWorkSlots];
  }

  // Calls visit(work, begin, end, i) with each of this GEMM's work tiles, empty ones included.
  template <class Visit>
  __device__ __forceinline__ void for_each_work_tile(Progress& progress, Visit visit) const {
#pragma unroll 1
    while (true) {
      const uint32_t i = progress.work_tiles++;
      int begin, end;
      const Work& work = await_work(i, begin, end);
      if (begin < 0) return;
      visit(work, begin, end, i);
    }
  }
};

}  // namespace gmg::sm90::skinny
