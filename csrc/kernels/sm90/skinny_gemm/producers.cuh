// The warps that fill the pipeline: with weights, with their scales, and with rows of x.
#pragma once

#include <bit>

#include "kernels/shared/device/prefetch.cuh"
#include "kernels/sm90/skinny_gemm/block.cuh"

namespace gmg::sm90::skinny {

template <class Format>
struct Producers : Block<Format> {
  using B = Block<Format>;
  using B::params, B::s, B::tile, B::p, B::w, B::header, B::pipeline, B::advance, B::address,
      B::kWarpTileK, B::kPerScale, B::kWeightBytes, B::kWarpgroup;

  // For the roles that fill stages: calls fill(first, k) with each stage of a work tile, once free.
  template <class Fill>
  __device__ __forceinline__ void for_each_stage(const Work& work, int begin, int end,
                                                 PipelineState& at, Fill fill) const {
    if (work.count == 0) return;
#pragma unroll 1
    for (int first = begin; first < end; first += tile.span) {
#pragma unroll 1
      for (int k = 0; k < w.k; k += s.stage_k, advance(at)) {
        header.empty[at.stage].wait(at.phase ^ 1);
        fill(first, k);
      }
    }
  }

  // The fence orders the consumers' loads before TMA's writes. In each of them it would cost 1%.
  template <class Fill>
  __device__ __forceinline__ void for_each_stage_by_tma(const Work& work, int begin, int end,
                                                        PipelineState& at, Fill fill) const {
    for_each_stage(work, begin, end, at, [&](int first, int k) {
      fence_proxy_async();
      fill(first, k);
    });
  }

  // What lies past a row's end are finite codes, which multiply zeros.
  __device__ __forceinline__ void load_ragged(const CUtensorMap& map, Barrier& full, uint8_t* to,
                                              int byte, int first, int expert) const {
    constexpr int kLine = skinny_stage::persistent::kRaggedLineBytes;
#pragma unroll 1
    for (int line = 0; line < kWeightBytes / 128; line += tile.span / 2) {
      const int odd = line >> (tile.log_rows - 1) & 1, row = 2 * line & (tile.rows - 1);
      load_box(map, full, to + line * kLine,
               byte + (line >> tile.log_rows) * 128 + odd * (int(w.row_stride) - 8),
               tile.weight_row(first, row) / 2, expert, cute::TMA::CacheHintSm90::EVICT_FIRST);
    }
  }

  // A stage's weights lie as [128 bytes of K][tile row]. Rows past the end of gate's part are up's,
  // and are multiplied but not stored.
  __device__ __forceinline__ void load_weights(Progress& progress) const {
    PipelineState& at = progress.at;
    this->for_each_work_tile(progress, [&](const Work& work, int begin, int end, uint32_t i) {
      const int group = __shfl_sync(~0u, work.expert, 0), expert = w.index_of(group);
      const CUtensorMap& map = params.weights[w.is_appended(group)];
      warp_arrive(header.work_started);
      for_each_stage_by_tma(work, begin, end, at, [&](int first, uint32_t k) {
        if (!cute::elect_one_sync()) return;
        Barrier& full = header.full[at.stage];
        full.arrive_and_expect_tx(this->scales_start());
        int byte = k / 8 * Format::kBits;
        uint8_t* to = pipeline + at.stage * B::common.stage_bytes;
        if (this->is_ragged()) return load_ragged(map, full, to, byte, first, expert);
#pragma unroll 1
        for (int column = 0; column < tile.across;
             column += 2, byte += 128, to += tile.rows * 128) {
          constexpr auto kOnce = cute::TMA::CacheHintSm90::EVICT_FIRST;
          load_box(map, full, to, byte, first, expert, kOnce);
          if (tile.span < tile.rows) {
            load_box(map, full, to + tile.span * 128, byte, first + tile.part_rows, expert, kOnce);
          }
        }
      });
    });
    if (p.source == RowSource::kRouteToken && !B::pair) prefetch_down(at);
  }

  // Once its last stage has landed, the block brings the start of its work tile in the next kernel
  // into L2, so that memory does not idle between the two.
  __device__ __forceinline__ void prefetch_down(const PipelineState& end) const {
    constexpr int kBytes = 48 << 10;  // about what memory delivers to an SM meanwhile
    const SkinnySchedule& next = B::all.gemms[1].schedule;
    const Operand& down = B::all.gemms[1].gemm.weights;
    const int slot = next.row_blocks.divide(blockIdx.x),
              range = next.tiles_per_block * next.tile.rows;
    const int row_bytes = down.k / 8 * Format::kBits,
              first = (blockIdx.x - slot * next.row_blocks.value) * range;
    if (slot >= next.groups || header.choices[slot].expert < 0 || down.row_stride != row_bytes)
      return;
    const int64_t bytes = min(int64_t{min(range, down.rows - first)} * row_bytes, int64_t{kBytes});
    const uint8_t* from = down.values_of(header.choices[slot].expert) + int64_t{first} * row_bytes;
    header.full[(end.stage ? end.stage : s.stages) - 1].wait(end.phase ^ (end.stage == 0));
    if (cute::elect_one_sync()) prefetch_bytes(from, bytes);
  }

  // A stage expects each lane of the scales' warp, since with copies each arrives.
  __device__ static void arrive_for_other_lanes(Barrier& full) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0], 31;" ::"r"(cute::cast_smem_ptr_to_uint(&full))
                 : "memory");
  }

  // Scale groups lie as [tile row][scale_pitch]. A box is at least 16 bytes wide and starts at such
  // a multiple, so two stages with 8 bytes a row each load the same box.
  __device__ __forceinline__ void load_scale_boxes(int group, const PipelineState& at, int first,
                                                   uint32_t k) const {
    if (!cute::elect_one_sync()) return;
    Barrier& full = header.full[at.stage];
    uint8_t* to = pipeline + at.stage * B::common.stage_bytes + this->scales_start();
    arrive_for_other_lanes(full);
    full.arrive_and_expect_tx(tile.rows * s.scale_pitch);
    const CUtensorMap& map = params.scales[w.is_appended(group)];
    const int expert = w.index_of(group), byte = Format::scale_byte(w.scale_groups, k) & ~15;
    load_box(map, full, to, byte, first, expert);
    if (tile.span < tile.rows) {
      load_box(map, full, to + tile.span * s.scale_pitch, byte, first + tile.part_rows, expert);
    }
  }

  // By the time that a tile's first stage is free, the tile that had its slot has been multiplied.
  __device__ __forceinline__ void load_tile_scales(const uint8_t* scales, const PipelineState& at,
                                                   int first, int k, int& slot) const {
    uint8_t* to = pipeline + s.tile_scales + slot * s.tile_scale_bytes;
    if (k == 0 && ++slot == s.tile_scale_slots) slot = 0;
    if (!cute::elect_one_sync()) return;
    Barrier& full = header.full[at.stage];
    arrive_for_other_lanes(full);
    if (k > 0) return full.arrive();
    const int bytes = min(tile.span, tile.part_rows - first) * s.scales_of_row,
              parts = tile.span < tile.rows ? 2 : 1;
    full.arrive_and_expect_tx(parts * bytes);
#pragma unroll 1
    for (int part = 0; part < parts; ++part) {
      load_bytes(scales + int64_t{first + part * tile.part_rows} * s.scales_of_row, full,
                 to + part * s.part_scale_bytes, bytes);
    }
  }

  // For the rest. Those that start at any byte get the aligned words around their share.
  template <bool Aligned>
  __device__ __forceinline__ void copy_scale_bytes(const uint8_t* scales, uint32_t to, int first,
                                                   uint32_t k) const {
    constexpr int kStep = 4, kWarpTileBytes = kWarpTileK / kPerScale;
    constexpr int kCopies = skinny_stage::kThreads * kWarpTileBytes / kStep / 32;
    const int log_words = tile.log_across + std::countr_zero(unsigned{kWarpTileBytes}) -
                          std::countr_zero(unsigned{kStep});
    const uint32_t word = lane_id() & ((1 << log_words) - 1), byte = k / kPerScale + kStep * word;
    const int left = s.scales_of_row - byte;
#pragma unroll 1
    for (int i = 0; i < kCopies; ++i) {
      const int row = (32 * i + lane_id()) >> log_words;
      const uint32_t own_to = to + row * s.scale_pitch + kStep * word;
      const uint8_t* from =
          scales + byte +
          uint64_t(uint32_t(tile.weight_row(first, row))) * uint32_t(s.scales_of_row);
      const bool exists = tile.rows_left(first, row) > 0;
      if constexpr (Aligned) {
        copy4(own_to, from, exists && left > 0);
      } else {
        const int before = reinterpret_cast<uintptr_t>(from) % 4,
                  available = exists ? left + before : 0;
        copy4_partial(own_to, from - before, available);
        if (word + 1 == 1 << log_words) copy4_partial(own_to + 4, from - before + 4, available - 4);
      }
    }
  }

  // FP8's lie as [warp tile across][16 rows].
  __device__ __forceinline__ void copy_block_scales(int expert, uint32_t to, int first,
                                                    int k) const {
    if (!w.scale || lane_id() >= 16) return;
    const int row = lane_id() * 16 & (tile.rows - 1),
              own_k = k + (lane_id() * 16 >> tile.log_rows) * kWarpTileK;
    copy4(to + 4 * lane_id(), w.block_scale(expert, tile.weight_row(first, row), own_k),
          tile.rows_left(first, row) > 0 && own_k < w.k);
  }

  __device__ __forceinline__ void load_scales(Progress& progress) const {
    PipelineState& at = progress.at;
    int slot = 0;
    this->for_each_work_tile(progress, [&](const Work& work, int begin, int end, uint32_t) {
      const int expert = __shfl_sync(~0u, work.expert, 0);
      const uint8_t* scales = w.scale_bytes_of(expert);
      const auto by_tma = [&](auto load) { for_each_stage_by_tma(work, begin, end, at, load); };
      const auto by_copies = [&](auto copy) {
        for_each_stage(work, begin, end, at, [&](int first, int k) {
          copy(address(at) + this->scales_start(), first, k);
          arrive_after_copies(raw(header.full[at.stage]));
        });
      };
      if constexpr (Format::kBlockScales) {
        by_copies([&](uint32_t to, int first, int k) { copy_block_scales(expert, to, first, k); });
      } else if (s.scale_loads == ScaleLoads::kBoxes) {
        by_tma([&](int first, int k) { load_scale_boxes(expert, at, first, k); });
      } else if (s.scale_loads == ScaleLoads::kWholeTiles) {
        by_tma([&](int first, int k) { load_tile_scales(scales, at, first, k, slot); });
      } else if constexpr (Format::kFloatScales) {
        by_copies([&](uint32_t to, int first, int k) {
#pragma unroll 1
          for (int row = lane_id(); row < tile.rows; row += 32) {
            Format::copy_groups(w, to + row * s.scale_pitch,
                                scales + int64_t{tile.weight_row(first, row)} * s.scales_of_row,
                                tile.rows_left(first, row) > 0, k, s.stage_k);
          }
        });
      } else {
        by_copies([&](uint32_t to, int first, int k) {
          s.scales_of_row % 4 == 0 ? copy_scale_bytes<true>(scales, to, first, k)
                                   : copy_scale_bytes<false>(scales, to, first, k);
        });
      }
    });
  }

  // x lies as [warp tile across][token][the warp tile's share of K]. A thread takes the same chunk
  // of every few tokens. Two such steps are a multiple of the format's swizzle period.
  __device__ __forceinline__ void gather(Progress& progress) const {
    constexpr int kChunks = kWarpTileK / 8,
                  kCopies = skinny_stage::persistent::kMaxXBytes / 16 / kWarpgroup;
    const int log_chunks = std::countr_zero(unsigned{kChunks}) + tile.log_across;
    const uint32_t thread = threadIdx.x % kWarpgroup, chunk = thread & ((1 << log_chunks) - 1);
    const auto token_of = [&](uint32_t thread, int copy) -> int {
      return (thread + copy * kWarpgroup) >> log_chunks;
    };
    const uint32_t start = s.x_start + chunk / kChunks * s.group_rows * (2 * kWarpTileK);
    const uint32_t to[2] = {kept(start + Format::x_offset(token_of(thread, 0), chunk % kChunks)),
                            kept(start + Format::x_offset(token_of(thread, 1), chunk % kChunks))};
    const uint32_t step = (2 * kWarpgroup >> log_chunks) * (2 * kWarpTileK);
    PipelineState& at = progress.at;
    grid_dependency_wait();
    this->for_each_work_tile(progress, [&](const Work& work, int begin, int end, uint32_t index) {
      const int count = work.count;
      const GroupRows& rows = this->await_rows(index).group;
      const uint8_t* from[kCopies];
      int copies = 0;
      const uint32_t own = thread_number() % kWarpgroup;
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        from[i] = p.x + 16 * chunk +
                  uint64_t(uint32_t(token_of(own, i) < count ? rows.x_row[token_of(own, i)] : 0)) *
                      uint32_t(2 * w.k);
        copies += token_of(own, i) < count;
      }
      for_each_stage(work, begin, end, at, [&](int, uint32_t k) {
        const bool real = k + 8 * chunk < w.k;
#pragma unroll
        for (int i = 0; i < kCopies; ++i) {
          if (i < copies) copy16(address(at) + to[i % 2] + i / 2 * step, from[i] + 2 * k, real);
        }
        arrive_after_copies(raw(header.full[at.stage]));
      });
    });
  }
};

}  // namespace gmg::sm90::skinny
