// The expert GEMM of a layer on Hopper; core/expert_gemm.h says what it computes.
//
// It has the portable kernel's tiles, formats and sums, but spends far fewer instructions on anything
// other than multiplying, which decoding FP4 at the speed of memory demands. Blocks are persistent;
// an item of work is one group by a run of tiles. The warps have four roles:
//
//   8 multipliers   take a slice of each stage, and hand over their sums at the end of a tile
//   4 finishers     add those up, apply the epilogue and store
//   2 loaders       fetch weights by TMA, and their scales
//   2 gatherers     fetch the group's rows of x
//
// In the down projection only gatherers and finishers wait for the previous kernel, so the ring is
// full of weights by the time that it ends.
#pragma once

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
  CUtensorMap weights;
};

template <class Format, class T, int TokenTiles>
struct LayerGemm {
  static constexpr WeightFormat kFormat = Format::kFormat;
  static constexpr int kSliceK = expert_stage::slice_k(kFormat), kPerScale = values_per_scale(kFormat);
  static constexpr int kWeightBytes = expert_stage::persistent::kWeightBytes;
  static constexpr int kMostStages = expert_stage::persistent::kMostStages;
  static constexpr int kThreads = 512, kFinishers = 128, kGatherers = 64;
  static constexpr bool kHasScales = kFormat != WeightFormat::kDense;

  struct Header {
    Barrier full[kMostStages], empty[kMostStages], sums_full, sums_empty;
    Work items[expert_stage::persistent::kMostItems];
    Choice choices[kMostTopK];
    GroupRows rows;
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
  const int items = s.items_per_block;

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
  __device__ float* sums() const { return reinterpret_cast<float*>(ring + s.stages * s.stage_bytes); }

  // Calls visit(work, begin, end) with each item's rows of the weights, empty items included.
  template <class Visit>
  __device__ __forceinline__ void for_each_item(Visit visit) const {
#pragma unroll 1
    for (int i = 0; i < items; ++i) {
      const Work& work = header.items[i];
      const int run = s.tiles_per_block * tile.span, begin = __shfl_sync(~0u, work.row_block, 0) * run;
      if (begin < 0) return;
      visit(work, begin, min(begin + run, tile.part_rows));
    }
  }

  // For the roles that fill stages: calls fill(first, k, at) with each stage of an item, once free.
  template <class Fill>
  __device__ __forceinline__ void for_each_stage(const Work& work, int begin, int end, Position& at, Fill fill) const {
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
    for_each_item([&](const Work& work, int begin, int end) {
      const int expert = __shfl_sync(~0u, work.expert, 0);
      for_each_stage(work, begin, end, at, [&](int first, uint32_t k) {
        if (!cute::elect_one_sync()) return;
        Barrier& full = header.full[at.stage];
        full.arrive_and_expect_tx(kWeightBytes);
        int byte = k / 8 * bits_of(kFormat);
        uint8_t* to = ring + at.stage * s.stage_bytes;
#pragma unroll 1
        for (int column = 0; column < tile.across; column += 2, byte += 128, to += tile.rows * 128) {
          constexpr auto kOnce = cute::TMA::CacheHintSm90::EVICT_FIRST;
          load_box(params.weights, full, to, byte, first, expert, kOnce);
          if (tile.span < tile.rows) {
            load_box(params.weights, full, to + tile.span * 128, byte, first + tile.part_rows, expert, kOnce);
          }
        }
      });
    });
  }

  // FP4's scales lie as [tile row][scale_pitch]. `Bytes` at a time; 0 stands for rows that start at
  // any byte, which get the aligned words around their share.
  template <int Bytes>
  __device__ __forceinline__ void copy_scale_bytes(const uint8_t* scales, uint32_t to, int first, uint32_t k) const {
    constexpr int kStep = Bytes ? Bytes : 4, kSliceBytes = kSliceK / kPerScale;
    constexpr int kCopies = expert_stage::kThreads * kSliceBytes / kStep / 32;
    const int log_pieces = tile.log_across + std::countr_zero(unsigned{kSliceBytes}) - std::countr_zero(unsigned{kStep});
    const uint32_t piece = lane_id() & ((1 << log_pieces) - 1), byte = k / kPerScale + kStep * piece;
    const int left = s.scales_of_row - byte;
#pragma unroll 4
    for (int i = 0; i < kCopies; ++i) {
      const int row = (32 * i + lane_id()) >> log_pieces;
      const uint32_t own_to = to + row * s.scale_pitch + kStep * piece;
      const uint8_t* from = scales + byte + uint64_t(uint32_t(tile.weight_row(first, row))) * uint32_t(s.scales_of_row);
      const bool exists = tile.rows_left(first, row) > 0;
      if constexpr (Bytes == 16) {
        copy16_of_line(own_to, from, exists && left > 0);
      } else if constexpr (Bytes == 4) {
        copy4(own_to, from, exists && left > 0);
      } else {
        const int before = reinterpret_cast<uintptr_t>(from) % 4, available = exists ? left + before : 0;
        copy4_partial(own_to, from - before, available);
        if (piece + 1 == 1 << log_pieces) copy4_partial(own_to + 4, from - before + 4, available - 4);
      }
    }
  }

  // FP8's lie as [slice across][16 rows].
  __device__ __forceinline__ void copy_block_scales(int expert, uint32_t to, int first, int k) const {
    if (!w.scale || lane_id() >= 16) return;
    const int row = lane_id() * 16 & (tile.rows - 1), own_k = k + (lane_id() * 16 >> tile.log_rows) * kSliceK;
    copy4(to + 4 * lane_id(), w.block_scale(expert, tile.weight_row(first, row), own_k), tile.rows_left(first, row) > 0 && own_k < w.k);
  }

  __device__ __forceinline__ void load_scales() const {
    Position at;
    for_each_item([&](const Work& work, int begin, int end) {
      const int expert = work.expert;
      const uint8_t* scales = w.scale + int64_t{expert} * w.n * s.scales_of_row;
      for_each_stage(work, begin, end, at, [&](int first, int k) {
        const uint32_t to = address(at) + kWeightBytes;
        if constexpr (kFormat == WeightFormat::kFp8) {
          copy_block_scales(expert, to, first, k);
        } else if ((s.scales_of_row | s.stage_k / kPerScale | reinterpret_cast<uintptr_t>(w.scale)) % 16 == 0) {
          copy_scale_bytes<16>(scales, to, first, k);
        } else if (s.scales_of_row % 4 == 0) {
          copy_scale_bytes<4>(scales, to, first, k);
        } else {
          copy_scale_bytes<0>(scales, to, first, k);
        }
        arrive_after_copies(raw(header.full[at.stage]));
      });
    });
  }

  __device__ int slot_of(const Work& work, int index) const {
    return p.source == RowSource::kTable ? __ldcg(p.table.sorted + work.first + index) : work.first;
  }

  // x lies as [slice across][token][the slice's share of K]. Lane t knows token t's row. A warp's 32
  // chunks belong to one token or, where a token has fewer, to several.
  __device__ __forceinline__ void gather() const {
    constexpr int kChunks = kSliceK / 8;
    const int log_chunks = std::countr_zero(unsigned{kChunks}) + tile.log_across;
    Position at;
    for_each_item([&](const Work& work, int begin, int end) {
      const int count = work.count;
      const uint32_t row = lane_id() < count ? p.slots_per_x_row.divide(slot_of(work, lane_id())) : 0;
      wait_for_previous_kernel();
      for_each_stage(work, begin, end, at, [&](int, int k) {
        const uint32_t to = address(at) + s.x_start;
#pragma unroll 2
        for (int first = threadIdx.x % kGatherers / 32 * 32; first < count << log_chunks; first += kGatherers) {
          const uint32_t index = first + lane_id(), token = index >> log_chunks, chunk = index & ((1 << log_chunks) - 1);
          const uint32_t own_k = k + 8 * chunk, own_row = __shfl_sync(~0u, row, token);
          if (token >= count) continue;
          copy16(to + chunk / kChunks * s.group_rows * (2 * kSliceK) + Format::x_offset(token, chunk % kChunks),
                 p.x + 2 * own_k + uint64_t{own_row} * uint32_t(2 * w.k), own_k < w.k);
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

  // Tiles are multiples of 16 rows apart, so a row's scales are as far off alignment in all of them.
  __device__ __forceinline__ void place_scales(Slice& slice, int expert, int down, int across) const {
    slice.scale_step = 8 * s.scale_pitch;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = 32 * down + 16 * i + lane_id() / 4;
      const uint32_t before = (uint32_t(expert) * w.n + tile.weight_row(0, row)) * s.scales_of_row % 4;
      slice.scales[i] = kept(kWeightBytes + row * s.scale_pitch + across * (kSliceK / kPerScale) + before + Format::lane_scales());
    }
  }

  __device__ __forceinline__ void multiply(int warp) const {
    const int down = warp & (tile.rows / 32 - 1), across = warp >> (tile.log_rows - 5);
    Slice own = slice_of(down, across);
    Position at;
    uint32_t sums_phase = 0;
    for_each_item([&](const Work& work, int begin, int end) {
      const int count = __shfl_sync(~0u, work.count, 0);
      if (count == 0) return;
      if constexpr (kPerScale > 0) place_scales(own, work.expert, down, across);
#pragma unroll 1
      for (int first = begin; first < end; first += tile.span) {
        float sum[2][TokenTiles][4] = {};
        with_token_tiles<TokenTiles>(count, [&]<int N>() {
#pragma unroll 1
          for (int left = w.k; left > 0; left -= s.stage_k, advance(at)) {
            header.full[at.stage].wait(at.phase);
            asm volatile("" ::: "memory");
            if (across * kSliceK < left) Format::template multiply<T, N, 128>(sum, own.in(address(at)));
            asm volatile("" ::: "memory");
            warp_arrive(header.empty[at.stage]);
          }
        });
        header.sums_empty.wait(sums_phase ^= 1);
        asm volatile("" ::: "memory");
        deposit(sum, sums(), tile, count, down, across);
        warp_arrive(header.sums_full);
      }
    });
  }

  __device__ __forceinline__ void finish() const {
    const int thread = threadIdx.x % kFinishers;
    uint32_t phase = 0;
    for_each_item([&](const Work& work, int begin, int end) {
      if (const int count = work.count; count > 0) {
        const ExpertEpilogue epilogue(p, tile, work.expert, count, Format::template gain<T>());
        const int slot = thread < count ? slot_of(work, thread) : 0;
        epilogue.prefetch(begin, end, thread);
        sync_threads<kFinishers>();  // the last item's rows have been used
        if (thread < count) header.rows.set(thread, p, slot, work);
        sync_threads<kFinishers>();
        wait_for_previous_kernel();
#pragma unroll 1
        for (int first = begin; first < end; first += tile.span, phase ^= 1) {
          const auto column = epilogue.column(first, thread);
          header.sums_full.wait(phase);
          asm volatile("" ::: "memory");
          epilogue.write<kFinishers>(sums(), column, header.rows);
          warp_arrive(header.sums_empty);
        }
      }
      if (TokenTiles == 1 && p.source == RowSource::kSumToken) {
        wait_for_previous_kernel();
        sum_if_last<kFinishers>(p, work.row_block, begin, end, thread);
      }
    });
    wait_for_previous_kernel();  // so that this kernel's end implies that of the one before
  }

  // Items go round the blocks. An item past the last real group has the row block -1.
  __device__ __forceinline__ void list_items() const {
    const unsigned all = s.groups * s.row_blocks.value;
    if (TokenTiles == 1 && p.source == RowSource::kRouteToken) {
      const int last = s.row_blocks.divide(min(blockIdx.x + (items - 1) * gridDim.x, all - 1));
      route_one_token(p, last, header.choices, ring);
      if (threadIdx.x < 32) cutlass::arch::fence_view_async_shared();  // TMA overwrites what it used
    }
    if (threadIdx.x >= items) return;
    const unsigned index = blockIdx.x + threadIdx.x * gridDim.x;
    Work work{.row_block = -1};
    if (index < all) work = WorkFinder(p, s, index).find_in_layer(header.choices);
    if (p.source == RowSource::kTable && work.count == 0) work.row_block = -1;
    header.items[threadIdx.x] = work;
  }

  __device__ __forceinline__ void run() const {
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp == 15 && cute::elect_one_sync()) {
      cute::prefetch_tma_descriptor(&params.weights);
#pragma unroll 1
      for (int i = 0; i < s.stages; ++i) {
        header.full[i].init(1 + 32 * kHasScales + kGatherers);
        header.empty[i].init(expert_stage::kWarps);
      }
      header.sums_full.init(expert_stage::kWarps), header.sums_empty.init(kFinishers / 32);
      cutlass::arch::fence_barrier_init();
    }
    if (p.start != ExpertGemm::Start::kEarlyKnowingRows) wait_for_previous_kernel();
    list_items();
    __syncthreads();
    allow_next_kernel();

    if (warp < 8) {
      multiply(warp);
    } else if (warp < 12) {
      finish();
    } else if (warp < 14) {
      gather();
    } else if (warp == 14) {
      if constexpr (kHasScales) load_scales();
    } else {
      load_weights();
    }
  }
};

// With few tokens, a block of the down projection can wait beside one of the first GEMM.
template <class Format, class T, int TokenTiles>
__global__ void __launch_bounds__(512, TokenTiles == 1 ? 2 : 1) layer_gemm(const __grid_constant__ LayerGemmParams params) {
  extern __shared__ __align__(1024) uint8_t memory[];
  LayerGemm<Format, T, TokenTiles>{params, memory}.run();
}

template <class Format, class T, int TokenTiles>
void launch_layer_gemm(const ExpertGemm& p, const ExpertSchedule& s, const Stream& stream) {
  const Weights& w = p.weights;
  const ByteMatrices bytes{w.data, int64_t{w.k} * bits_of(w.format) / 8, w.n, w.experts, w.line_stride, w.expert_stride};
  const int items = s.groups * s.row_blocks.value, blocks = std::min(items, stream.gpu.sms);
  LayerGemmParams params{s, p, swizzled_box_map(bytes, s.tile.span)};
  params.schedule.items_per_block = ceil_div(items, blocks);
  launch<layer_gemm<Format, T, TokenTiles>>(
      stream, {.blocks = blocks, .threads = 512, .shared_bytes = s.shared_bytes, .early = p.start != ExpertGemm::Start::kInOrder}, params);
}

// A format's kernels: both activation types, for up to 8 and up to 32 tokens, in each tile height.
template <class Format>
struct RegisterLayerFormat {
  explicit RegisterLayerFormat(const char* name) {
    add<__nv_bfloat16, 1>(name), add<__nv_bfloat16, 4>(name), add<__half, 1>(name), add<__half, 4>(name);
  }

  template <class T, int TokenTiles>
  static void add(const char* format_name) {
    using namespace expert_stage::persistent;
    for (int weight_rows = 32; weight_rows <= 128; weight_rows *= 2) {
      int tokens = 8 * TokenTiles;
      while (stages_in(kWholeSm, Format::kFormat, weight_rows, tokens) < 4) tokens -= 8;
      if (TokenTiles > 1 && tokens == 8) continue;
      Register<ExpertKernel>{{concat("layer_", format_name, "_", kDTypeOf<T>, "_", tokens, "x", weight_rows), Format::kFormat,
                              kDTypeOf<T>, tokens, weight_rows, true, launch_layer_gemm<Format, T, TokenTiles>}};
    }
  }
};

}  // namespace gmg::sm90
