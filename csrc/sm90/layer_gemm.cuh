// The expert GEMM of a layer on Hopper; core/expert_gemm.h says what it computes.
//
// It has the portable kernel's tiles, formats and sums, but spends far fewer instructions on
// anything other than multiplying, which decoding FP4 at the speed of memory demands. Blocks are
// persistent; an item of work is one group by a run of tiles. The warps have five roles:
//
//   8 multipliers   take a slice of each stage, and hand over their sums at the end of a tile
//   8 finishers     add those up, apply the epilogue and store; two teams take tiles in turn
//   4 gatherers     fetch the group's rows of x
//   2 loaders       fetch weights by TMA, and their scales
//   2 clerks        take items, and look up their rows
//
// A lone warp issues an instruction every six clocks or so, and a stage lasts about 1,250. That is
// why the helpers are so many.
//
// In the down projection only gatherers and finishers wait for the previous kernel, so the ring
// fills with weights meanwhile.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <bit>

#include "core/registry.h"
#include "device/elements.cuh"
#include "device/tma.h"
#include "formats/slice.cuh"
#include "portable/combine.cuh"
#include "portable/expert_epilogue.cuh"
#include "sm90/pipeline.cuh"

namespace gmg::sm90 {

struct LayerGemmParams {
  ExpertSchedule schedule;
  ExpertGemm gemm;
  CUtensorMap weights, scales;
};

inline constexpr int kLayerThreads = 768;

template <class Format, class T>
struct LayerGemm {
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

  const LayerGemmParams& params;
  uint8_t* memory;
  const ExpertSchedule& s = params.schedule;
  const ExpertTile& tile = s.tile;
  const ExpertGemm& p = params.gemm;
  const Weights& w = p.weights;
  Header& header = *reinterpret_cast<Header*>(memory);
  uint8_t* const ring = memory + expert_stage::persistent::kHeaderBytes;

  // One role's position in the ring.
  struct Position {
    uint32_t stage = 0, phase = 0;
  };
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

  // For the roles that fill stages: calls fill(first, k, at) with each stage of an item, once free.
  template <class Fill>
  __device__ __forceinline__ void for_each_stage(const Work& work, int begin, int end, Position& at,
                                                 Fill fill) const {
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

  // A stage's weights lie as [128 bytes of K][tile row]. Rows past the end of gate's part are up's,
  // and are multiplied but not stored.
  __device__ __forceinline__ void load_weights() const {
    Position at;
    for_each_item([&](const Work& work, int begin, int end, uint32_t) {
      const int expert = __shfl_sync(~0u, work.expert, 0);
      warp_arrive(header.item_started);
      for_each_stage(work, begin, end, at, [&](int first, uint32_t k) {
        if (!cute::elect_one_sync()) return;
        Barrier& full = header.full[at.stage];
        full.arrive_and_expect_tx(kWeightBytes);
        int byte = k / 8 * bits_of(kFormat);
        uint8_t* to = ring + at.stage * s.stage_bytes;
#pragma unroll 1
        for (int column = 0; column < tile.across;
             column += 2, byte += 128, to += tile.rows * 128) {
          constexpr auto kOnce = cute::TMA::CacheHintSm90::EVICT_FIRST;
          load_box(params.weights, full, to, byte, first, expert, kOnce);
          if (tile.span < tile.rows) {
            load_box(params.weights, full, to + tile.span * 128, byte, first + tile.part_rows,
                     expert, kOnce);
          }
        }
      });
    });
    if (!s.next.values.data || header.next.count == 0) return;
    header.full[(at.stage ? at.stage : s.stages) - 1].wait(at.phase ^
                                                           (at.stage == 0));  // the last stage
    if (cute::elect_one_sync()) {
      prefetch_run(s.next.scales);
      prefetch_run(s.next.values);
    }
  }

  __device__ __forceinline__ void prefetch_run(const NextWeights::Buffer& buffer) const {
    if (!buffer.data) return;
    const int64_t start = header.next.row_block * buffer.run_bytes;
    const int bytes = min(buffer.most_bytes, buffer.expert_bytes - start);
    cute::SM90_BULK_COPY_G2S::PREFETCH::copy(
        buffer.data + header.next.expert * buffer.expert_stride + start, bytes);
  }

  // FP4's scales lie as [tile row][scale_pitch]. A box is at least 16 bytes wide and starts at such
  // a multiple, so two stages with 8 bytes a row each load the same box.
  __device__ __forceinline__ void load_scale_boxes(int expert, const Position& at, int first,
                                                   uint32_t k) const {
    if (!cute::elect_one_sync()) return;
    Barrier& full = header.full[at.stage];
    uint8_t* to = ring + at.stage * s.stage_bytes + kWeightBytes;
    full.arrive_and_expect_tx(tile.rows * s.scale_pitch);
    load_box(params.scales, full, to, k / kPerScale & ~15, first, expert);
    if (tile.span < tile.rows) {
      load_box(params.scales, full, to + tile.span * s.scale_pitch, k / kPerScale & ~15,
               first + tile.part_rows, expert);
    }
  }

  // By the time that a tile's first stage is free, the tile that had its slot has been multiplied.
  __device__ __forceinline__ void load_tile_scales(const uint8_t* scales, const Position& at,
                                                   int first, int k, int& slot) const {
    uint8_t* to = ring + s.tile_scales + slot * s.tile_scale_bytes;
    if (k == 0 && ++slot == s.tile_scale_slots) slot = 0;
    if (!cute::elect_one_sync()) return;
    Barrier& full = header.full[at.stage];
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

  // For the rest. Those that start at any byte get the aligned words around their
  // share.
  template <bool Aligned>
  __device__ __forceinline__ void copy_scale_bytes(const uint8_t* scales, uint32_t to, int first,
                                                   uint32_t k) const {
    constexpr int kStep = 4, kSliceBytes = kSliceK / kPerScale;
    constexpr int kCopies = expert_stage::kThreads * kSliceBytes / kStep / 32;
    const int log_pieces = tile.log_across + std::countr_zero(unsigned{kSliceBytes}) -
                           std::countr_zero(unsigned{kStep});
    const uint32_t piece = lane_id() & ((1 << log_pieces) - 1),
                   byte = k / kPerScale + kStep * piece;
    const int left = s.scales_of_row - byte;
#pragma unroll 4
    for (int i = 0; i < kCopies; ++i) {
      const int row = (32 * i + lane_id()) >> log_pieces;
      const uint32_t own_to = to + row * s.scale_pitch + kStep * piece;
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
        if (piece + 1 == 1 << log_pieces)
          copy4_partial(own_to + 4, from - before + 4, available - 4);
      }
    }
  }

  // FP8's lie as [slice across][16 rows].
  __device__ __forceinline__ void copy_block_scales(int expert, uint32_t to, int first,
                                                    int k) const {
    if (!w.scale || lane_id() >= 16) return;
    const int row = lane_id() * 16 & (tile.rows - 1),
              own_k = k + (lane_id() * 16 >> tile.log_rows) * kSliceK;
    copy4(to + 4 * lane_id(), w.block_scale(expert, tile.weight_row(first, row), own_k),
          tile.rows_left(first, row) > 0 && own_k < w.k);
  }

  __device__ __forceinline__ void load_scales() const {
    Position at;
    int slot = 0;
    for_each_item([&](const Work& work, int begin, int end, uint32_t) {
      const int expert = __shfl_sync(~0u, work.expert, 0);
      const uint8_t* scales = w.scale + int64_t{expert} * w.n * s.scales_of_row;
      for_each_stage(work, begin, end, at, [&](int first, int k) {
        const uint32_t to = address(at) + kWeightBytes;
        if constexpr (kFormat == WeightFormat::kFp8) {
          copy_block_scales(expert, to, first, k);
        } else if (s.scale_loads == ScaleLoads::kWholeTiles) {
          return load_tile_scales(scales, at, first, k, slot);
        } else if (s.scale_loads == ScaleLoads::kBoxes) {
          return load_scale_boxes(expert, at, first, k);
        } else if (s.scales_of_row % 4 == 0) {
          copy_scale_bytes<true>(scales, to, first, k);
        } else {
          copy_scale_bytes<false>(scales, to, first, k);
        }
        arrive_after_copies(raw(header.full[at.stage]));
      });
    });
  }

  // x lies as [slice across][token][the slice's share of K]. A thread takes the same chunk of every
  // few tokens. Two such steps are a multiple of the format's swizzle period.
  __device__ __forceinline__ void gather() const {
    constexpr int kChunks = kSliceK / 8,
                  kCopies = expert_stage::persistent::kMostXBytes / 16 / kTeam;
    const int log_chunks = std::countr_zero(unsigned{kChunks}) + tile.log_across;
    const uint32_t thread = threadIdx.x % kTeam, chunk = thread & ((1 << log_chunks) - 1);
    const auto token = [&](int copy) -> int { return (thread + copy * kTeam) >> log_chunks; };
    const uint32_t start = s.x_start + chunk / kChunks * s.group_rows * (2 * kSliceK);
    const uint32_t to[2] = {kept(start + Format::x_offset(token(0), chunk % kChunks)),
                            kept(start + Format::x_offset(token(1), chunk % kChunks))};
    const uint32_t step = (2 * kTeam >> log_chunks) * (2 * kSliceK);
    Position at;
    wait_for_previous_kernel();
    for_each_item([&](const Work& work, int begin, int end, uint32_t item) {
      const int count = work.count;
      const GroupRows& rows = await_rows(item).group;
      const uint8_t* from[kCopies];
      int copies = 0;
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        from[i] =
            p.x + 16 * chunk +
            uint64_t(uint32_t(token(i) < count ? rows.x_row[token(i)] : 0)) * uint32_t(2 * w.k);
        copies += token(i) < count;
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

  __device__ __forceinline__ Slice slice_of(int down, int across) const {
    const uint32_t lane_weights = Format::template lane_weights<128>() ^ across % 2 * 64;
    Slice slice{kept((across / 2 * tile.rows + 32 * down) * 128 + lane_weights),
                kept(s.x_start + across * s.group_rows * (2 * kSliceK) + Format::lane_x())};
    if constexpr (kFormat == WeightFormat::kFp8) {
      slice.scales[0] = kWeightBytes + 4 * ((across * tile.rows + 32 * down) / 16);
      slice.scales[1] = slice.scales[0] + 4, slice.scaled = w.scale;
    }
    return slice;
  }

  // Tiles are multiples of 16 rows apart, so a row's scales are as far off alignment in all of
  // them.
  __device__ __forceinline__ void place_scales(Slice& slice, int expert, int down,
                                               int across) const {
    slice.scale_step = 8 * s.scale_pitch;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = 32 * down + 16 * i + lane_id() / 4;
      uint32_t offset = row * s.scale_pitch;
      if (s.scale_loads == ScaleLoads::kCopies) {
        offset += (uint32_t(expert) * w.n + tile.weight_row(0, row)) * s.scales_of_row % 4;
      } else if (s.scale_loads == ScaleLoads::kWholeTiles && row >= tile.span) {
        offset += s.part_scale_bytes - tile.span * s.scale_pitch;
      }
      slice.scales[i] = kept(offset + across * (kSliceK / kPerScale) + Format::lane_scales());
    }
  }

  // The compiler would work these addresses out again for each stage, in a slow chain of uniform
  // instructions, so they are kept in registers.
  struct Cursor {
    uint32_t stage, barriers, phase;
    uint32_t tiles, sums_barriers, scale_slot;
  };

  __device__ static Barrier& barrier_at(uint32_t address) {
    return *static_cast<Barrier*>(__cvta_shared_to_generic(address));
  }

  template <int N>
  __device__ __forceinline__ void multiply_tile(float (&sum)[2][N][4], const Slice& own, Cursor& at,
                                                const Cursor& start, int k, int own_k) const {
    // FP4's scales lie in the stage, or in a ring of their own. Two stages may share a box.
    const bool whole = s.scale_loads == ScaleLoads::kWholeTiles;
    const uint32_t tile_scales =
        whole ? start.stage + s.tile_scales + at.scale_slot * s.tile_scale_bytes : kWeightBytes;
#pragma unroll 1
    for (int done = 0; done < k; done += s.stage_k) {
      Slice slice = own.in(at.stage);
      if constexpr (kPerScale > 0) {
        const uint32_t scales = tile_scales + (at.stage & s.scale_stage_mask) +
                                (uint32_t(done) / kPerScale & s.scale_k_mask);
        slice.scales[0] = scales + own.scales[0], slice.scales[1] = scales + own.scales[1];
      }
      barrier_at(at.barriers).wait(at.phase);
      asm volatile("" ::: "memory");
      if (done + own_k < k) Format::template multiply<T, N, 128>(sum, slice);
      asm volatile("" ::: "memory");
      warp_arrive(barrier_at(at.barriers + sizeof header.full));
      at.stage += s.stage_bytes, at.barriers += sizeof(Barrier);
      if (at.barriers == start.barriers + s.stages * sizeof(Barrier))
        at.stage = start.stage, at.barriers = start.barriers, at.phase ^= 1;
    }
    if (++at.scale_slot == s.tile_scale_slots) at.scale_slot = 0;
  }

  __device__ __forceinline__ void multiply(int warp) const {
    const int down = warp & (tile.rows / 32 - 1), across = warp >> (tile.log_rows - 5);
    Slice own = slice_of(down, across);
    if constexpr (kPerScale > 0) place_scales(own, 0, down, across);
    const auto address_of = [](const void* place) {
      return kept(cute::cast_smem_ptr_to_uint(place));
    };
    const Cursor start{
        address_of(ring), address_of(header.full), 0, 0, address_of(header.sums_full), 0};
    const int own_k = kept(across * kSliceK);

    // Item -1 is a rehearsal on spare barriers and whatever the ring holds. It fetches the code,
    // for each number of token tiles, while the previous kernel runs and memory is not yet
    // saturated.
    const bool rehearses = p.start == ExpertGemm::Start::kEarly && p.source == RowSource::kTable;
    Cursor at{start.stage, start.barriers + kMostStages * 8, 1, 0, start.sums_barriers + 2 * 8, 0};
#pragma unroll 1
    for (int i = -rehearses;; ++i) {
      int count = 0, begin = 0, end = 1, k = 1;
      if (i == 0) at = start;
      if (i >= 0) {
        const Work& work = await_item(i, begin, end);
        if (begin < 0) return;
        count = __shfl_sync(~0u, work.count, 0), k = w.k;
        if (count == 0) continue;
        if constexpr (kPerScale > 0) {
          if (s.scale_loads == ScaleLoads::kCopies) place_scales(own, work.expert, down, across);
        }
      }
      with_token_tiles<kTokenTiles>(
          i >= 0 ? count : min(s.group_rows, 8 * (warp % kTokenTiles) + 1), [&]<int N>() {
#pragma unroll 1
            for (int first = begin; first < end; first += tile.span, ++at.tiles) {
              float sum[2][N][4] = {};
              multiply_tile(sum, own, at, start, k, own_k);
              const uint32_t team = at.tiles % 2, full = at.sums_barriers + team * sizeof(Barrier);
              barrier_at(full + sizeof header.sums_full).wait(~(at.tiles / 2) % 2);
              asm volatile("" ::: "memory");
              const uint32_t sums = start.stage + s.stages * s.stage_bytes + team * s.sums_bytes;
              deposit(sum, static_cast<float*>(__cvta_shared_to_generic(sums)), tile, count, down,
                      across);
              warp_arrive(barrier_at(full));
            }
          });
    }
  }

  // Looks up what the gatherers and finishers need of each item, so that they never wait for
  // memory.
  __device__ __forceinline__ void look_up_rows() const {
    for_each_item([&](const Work& work, int begin, int end, uint32_t i) {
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

  __device__ __forceinline__ const Rows& await_rows(uint32_t i) const {
    header.rows_ready[i % kItemSlots].wait(i / kItemSlots % 2);
    asm volatile("" ::: "memory");
    return header.rows[i % kItemSlots];
  }

  __device__ __forceinline__ void finish(int team) const {
    const int thread = threadIdx.x % kTeam;
    uint32_t tiles = 0;
    wait_for_previous_kernel();
    for_each_item([&](const Work& work, int begin, int end, uint32_t i) {
      if (const int count = work.count; count > 0) {
        const Rows& rows = await_rows(i);
        const ExpertEpilogue epilogue(p, tile, work.expert, count, Format::template gain<T>(),
                                      rows.scales);
        epilogue.prefetch(begin, end, threadIdx.x % (2 * kTeam));
#pragma unroll 1
        for (int first = begin; first < end; first += tile.span, ++tiles) {
          if (tiles % 2 != team) continue;
          const auto column = epilogue.column(first, thread);
          header.sums_full[team].wait(tiles / 2 % 2);
          asm volatile("" ::: "memory");
          epilogue.write<kTeam>(sums(team), column, rows.group);
          warp_arrive(header.sums_empty[team]);
        }
      }
      if (p.source == RowSource::kSumToken)
        sum_if_last<2 * kTeam>(p, work.row_block, begin, end, threadIdx.x % (2 * kTeam));
    });
  }

  // An item past the last real group has the row block -1.
  __device__ __forceinline__ Work item_at(const Divisor& row_blocks, unsigned index) const {
    if (index >= s.groups * row_blocks.value) return {.row_block = -1};
    Work work = WorkFinder(p, s, row_blocks, index).find_in_layer(header.choices);
    if (p.source == RowSource::kTable && work.count == 0) work.row_block = -1;
    return work;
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

  __device__ __forceinline__ void run() const {
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp == 23 && cute::elect_one_sync()) {
      cute::prefetch_tma_descriptor(&params.weights);
      if (s.scale_loads == ScaleLoads::kBoxes) cute::prefetch_tma_descriptor(&params.scales);
#pragma unroll
      for (int i = 0; i <= kMostStages; ++i) {
        header.full[i].init(1 + (s.scale_loads == ScaleLoads::kCopies ? 32 * kHasScales : 1) +
                            kTeam),
            header.empty[i].init(expert_stage::kWarps);
        if (i < 3)
          header.sums_full[i].init(expert_stage::kWarps), header.sums_empty[i].init(kTeam / 32);
      }
      cutlass::arch::fence_barrier_init();
    }
    if (warp == 22 && cute::elect_one_sync()) {
#pragma unroll
      for (int i = 0; i < kItemSlots; ++i)
        header.item_ready[i].init(1), header.rows_ready[i].init(1);
      header.item_started.init(1);
    }
    if (kPerScale > 0 && s.scale_loads == ScaleLoads::kWholeTiles) {
      // Scales that are read past a row's end multiply zeros, and must be finite.
#pragma unroll 1
      for (int at = 16 * threadIdx.x; at < s.tile_scale_slots * s.tile_scale_bytes;
           at += 16 * kLayerThreads) {
        store(ring + s.tile_scales + at, uint4{});
      }
      cutlass::arch::fence_view_async_shared();
    }
    if (p.source == RowSource::kRouteToken) {
      wait_for_previous_kernel();
      route_one_token(p, header.choices, sums(0));
    }
    __syncthreads();

    // Six warpgroups start with 80 registers a thread, too few for a multiplier.
    if (warp < 8) {
      cutlass::arch::warpgroup_reg_alloc<112>();
      return multiply(warp);
    }
    cutlass::arch::warpgroup_reg_dealloc<64>();
    if (warp < 16) {
      finish(warp / 4 % 2);
    } else if (warp < 20) {
      gather();
    } else if (warp == 20) {
      load_weights();
    } else if (warp == 21) {
      if constexpr (kHasScales) load_scales();
    } else if (warp == 22) {
      if (p.start != ExpertGemm::Start::kEarlyKnowingRows) wait_for_previous_kernel();
      if (lane_id() < 1 + (s.next.values.data != nullptr)) {
        (lane_id() ? header.next : header.items[0]) =
            item_at(lane_id() ? s.next.row_blocks : s.row_blocks, blockIdx.x);
      }
      warp_arrive(header.item_ready[0]);
      if (fills_table(p)) fill_table(p, header.choices);
      allow_next_kernel();
      if (lane_id() == 0) deal_items();
    } else {
      look_up_rows();
    }
  }
};

template <class Format, class T>
__global__ void __launch_bounds__(kLayerThreads, 1)
    layer_gemm(const __grid_constant__ LayerGemmParams params) {
  extern __shared__ __align__(1024) uint8_t memory[];
  LayerGemm<Format, T>{params, memory}.run();
}

template <class Format, class T>
void launch_layer_gemm(const ExpertGemm& p, const ExpertSchedule& s, const Stream& stream) {
  const Weights& w = p.weights;
  const ByteMatrices bytes{
      w.data, int64_t{w.k} * bits_of(w.format) / 8, w.n, w.experts, w.line_stride, w.expert_stride};
  const int items = s.groups * s.row_blocks.value, blocks = std::min(items, stream.gpu.sms);
  LayerGemmParams params{s, p, box_map(bytes, s.tile.span)};
  if (s.scale_loads == ScaleLoads::kBoxes) {
    const int64_t row = s.scales_of_row;
    params.scales =
        box_map({w.scale, row, w.n, w.experts, row, w.n * row}, s.tile.span, s.scale_pitch);
  }
  launch<layer_gemm<Format, T>>(stream,
                                {.blocks = blocks,
                                 .threads = kLayerThreads,
                                 .shared_bytes = s.shared_bytes,
                                 .early = p.start != ExpertGemm::Start::kInOrder},
                                params);
}

// A format's kernels: both activation types. One compiled kernel serves every tile height.
template <class Format>
struct RegisterLayerFormat {
  explicit RegisterLayerFormat(const char* name) { add<__nv_bfloat16>(name), add<__half>(name); }

  template <class T>
  static void add(const char* format_name) {
    for (int weight_rows = 32; weight_rows <= 128; weight_rows *= 2) {
      const int tokens = expert_stage::persistent::most_tokens(Format::kFormat, weight_rows);
      Register<ExpertKernel>{
          {concat("layer_", format_name, "_", kDTypeOf<T>, "_", tokens, "x", weight_rows),
           Format::kFormat, kDTypeOf<T>, tokens, weight_rows, true, launch_layer_gemm<Format, T>}};
    }
  }
};

}  // namespace gmg::sm90
