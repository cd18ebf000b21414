// What the parts of Hopper's GEMM share: the tile's shape, and the block's memory and work tiles.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "kernels/shared/device/groups.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/device/sync.cuh"
#include "kernels/shared/epilogue/arithmetic.cuh"
#include "kernels/shared/formats/fragment.cuh"
#include "kernels/sm90/pipeline.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace gmg::sm90::gemm {

struct Params {
  GemmSchedule schedule;
  GemmProblem gemm;
  CUtensorMap w, out;
  // With k contiguous, one for each width of tile. A box that is too tall costs L2 bandwidth, also
  // where it is clipped.
  CUtensorMap x[16];
  CUtensorMap appended_w;

  __device__ const CUtensorMap& w_for(int group) const {
    return gemm.w.is_appended(group) ? appended_w : w;
  }
};

using Tile = GemmTile;

// A subtile of the result on its way out: 32 rows by 64 columns.
inline constexpr int kSubtileTokens = 32, kSubtileBytes = kSubtileTokens * 128;

inline constexpr int kAssistThreads = 64;  // of the producer, beside its TMA warp

// Which axis of an operand an instance is compiled to find contiguous.
enum class Major : int { kK, kRows, kEither };

// `E` is x's type, and `F` the format of w.
template <class E, WeightFormat F, int Tokens, int WeightRows, Consumers C, bool Promotes = false>
struct TileShape {
  using Element = E;
  using Format = F;
  static constexpr Consumers kConsumers = C;
  static constexpr bool kPingPong = C == Consumers::kPingPong,
                        kUnswapped = C == Consumers::kUnswapped, kPromotes = Promotes,
                        kFp8 = sizeof(E) == 1, kDequantizes = F::kBits < 8 * sizeof(E);
  static constexpr int kTokens = Tokens, kWeightRows = WeightRows;
  static constexpr int kSharers = kPingPong                    ? 1
                                  : C == Consumers::kQuartered ? 4
                                                               : 2;  // of w's rows
  static constexpr int kRowTiles = WeightRows / 64 / kSharers;       // of a warpgroup; by 64
  static constexpr int kConsumerWarps = kSharers == 4 ? 16 : kUnswapped && kRowTiles == 1 ? 12 : 8;
  static constexpr int kSubtiles = kConsumerWarps == 12 ? 6 : Tokens == 256 ? 4 : 2;
  static constexpr bool kHasBlockScales = kFp8 && Promotes;

  // The rest is what a producer's `Stage` may redefine.
  static constexpr Producer kProducer = Producer::kTma;
  static constexpr Major kWMajor = kFp8 || kDequantizes ? Major::kK : Major::kEither,
                         kXMajor = kWMajor;
  static constexpr bool kConverts = false, kGathers = false, kNeedsAlignedScales = false,
                        kMayHaveOddRows = false;
  static constexpr bool kScaled = kFp8 || kDequantizes;  // whether the epilogue fetches row scales
  static constexpr bool kNeedsFence = false;  // whether a full stage still lacks its proxy fence
  static constexpr int kStep = kUnswapped ? 64 : 16;  // of a tile's tokens
  static constexpr int kWBytes = WeightRows * 128, kScalePitch = 0, kXBlocks = 1,
                       kStageK = kGemmStageK / sizeof(E);
  // TMA starts at multiples of 16 bytes, so a tile's first stage may begin before its k does.
  static constexpr int kKAlignment = 16 / sizeof(E);
  static constexpr int kArrivals = 1, kLandings = 1;  // at a stage's `full` and `landed`
  static constexpr int kConsumerRegisters = kConsumerWarps == 12 ? 152 : 232,
                       kProducerRegisters = kConsumerWarps == 12 ? 56 : 40;
};

// A tile's shape with the constants that follow from how the producer fills its stages.
template <template <class> class P, class Shape>
struct Stage : Shape {};

inline ByteMatrices matrices_of(const Operand& of) {
  return {of.data,
          of.k_major ? of.row_bytes() : int64_t{of.rows} * of.spec.bits / 8,
          of.k_major ? of.rows : of.k,
          of.group_stride ? of.stack().groups : 1,
          of.line_stride(),
          of.group_stride,
          of.k_major ? 256 : 128};
}

template <class S>
struct Block {
  static constexpr int kTileSlots = 4;
  // Block scales come in batches of stages, through two places.
  static constexpr int kBatch = S::kUnswapped ? 8 : 4, kScalePitch = S::kTokens + 4;

  struct alignas(1024) Memory {
    uint8_t subtiles[2][S::kSubtiles][kSubtileBytes];
    Barrier full[kGemmMaxStages], empty[kGemmMaxStages];
    // For stages that are trimmed or fenced before they count as full.
    Barrier landed[kGemmMaxStages];
    Barrier tile_full[kTileSlots], tile_empty[kTileSlots], turn[2], scales_full, scales_empty;
    Tile tiles[kTileSlots];
    struct alignas(16) {
      float x[S::kUnswapped ? 4 : S::kTokens], w[64 * S::kRowTiles];
    } scales[S::kSharers == 4 ? 4 : 2];
    alignas(16) float block_scales[2][S::kHasBlockScales ? kBatch * kScalePitch : 4];
    uint2 table[S::kFp8 && S::kDequantizes ? 256 : 1];  // see mainloop_w4a8.cuh
  };

  const Params& params;
  Memory& memory;
  const GemmProblem& p = params.gemm;
  const GemmSchedule& s = params.schedule;
  const uint32_t pipeline = cute::cast_smem_ptr_to_uint(&memory) + sizeof(Memory);

  __device__ void advance(PipelineState& at) const { at.advance(s.stages); }
  __device__ void skip(PipelineState& at, uint32_t stages) const {
    const uint32_t laps = (at.stage + stages) / s.stages;
    at.stage += stages - laps * s.stages, at.phase ^= laps % 2;
  }
  __device__ uint32_t address(const PipelineState& at) const {
    return pipeline + at.stage * s.stage_bytes;
  }

  // As wgmma takes it: within the block, in units of 16 bytes.
  __device__ uint32_t operand_address(const PipelineState& at) const {
    return address(at) / 16 & 0x3FFF;
  }

  __device__ static int first_k(const Tile& tile) { return tile.k_begin & ~(S::kKAlignment - 1); }
  __device__ static int stages_of(const Tile& tile) {
    return tile.k_end > tile.k_begin
               ? ceil_div(uint32_t(tile.k_end - first_k(tile)), uint32_t{S::kStageK})
               : 0;
  }
  // Whether the stage at `k` holds some of another group's k.
  __device__ bool needs_trimming(const Tile& tile, int k) const {
    return (k < tile.k_begin) | ((k + S::kStageK > tile.k_end) & (tile.k_end < p.k));
  }

  // Block scales, which `kUnswapped` needs, never come with a split k.
  __device__ bool trims() const { return !S::kConverts && !S::kUnswapped && p.split == Split::kK; }
  __device__ bool has_block_scales() const { return S::kHasBlockScales && p.x.scale; }

  // By a consumer warp that is done with one batch of scales: returns the next one's offset in
  // `block_scales`, in bytes. `place` starts at 0. Once all have come, the other place is refilled.
  __device__ __forceinline__ uint32_t take_batch(uint32_t& place) const {
    memory.scales_full.wait(place);
    warp_arrive(memory.scales_empty);
    const uint32_t offset = place * sizeof memory.block_scales[0];
    place ^= 1;
    return offset;
  }

  // Whether a warp copies w's odd rows. Each of its lanes then arrives at a stage's barrier too.
  __device__ bool has_odd_rows() const { return S::kMayHaveOddRows && s.copies_odd_rows; }

  using Hint = cute::TMA::CacheHintSm90;
  __device__ Hint w_hint() const { return s.streams_w ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL; }
  __device__ uint64_t out_hint() const {
    return uint64_t(s.streams_out ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
  }

  // Calls `function.template operator()<Cluster>()`, so that a loop need not ask in each stage.
  template <class Function>
  __device__ __forceinline__ void with_cluster(Function function) const {
    s.cluster == 1 ? function.template operator()<1>() : function.template operator()<2>();
  }

  // Loads a box to the same place in each block of the cluster.
  template <int Cluster>
  __device__ __forceinline__ static void load_for_cluster(const CUtensorMap& map, Barrier& full,
                                                          uint32_t to, int byte, int line,
                                                          int matrix,
                                                          Hint hint = Hint::EVICT_NORMAL) {
    void* place = __cvta_shared_to_generic(to);
    if constexpr (Cluster == 1) {
      load_box(map, full, place, byte, line, matrix, hint);
    } else {
      cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, raw(full), 3, static_cast<uint64_t>(hint), place,
                                             byte, line, matrix);
    }
  }

  // By a consumer warp, which may then read the stage.
  __device__ __forceinline__ void wait_for(const PipelineState& at) const {
    memory.full[at.stage].wait(at.phase);
    if constexpr (S::kNeedsFence) fence_proxy_async();
  }

  // All blocks of the cluster write to a stage, so all must hear that it is free.
  __device__ __forceinline__ void release(uint32_t stage) const {
    memory.empty[stage].arrive(lane_id(), lane_id() < s.cluster);
  }

  // By a consumer warp that has no use for the next stages.
  __device__ __forceinline__ void pass_over(PipelineState& at, int stages) const {
#pragma unroll 1
    for (; stages > 0; --stages, advance(at))
      memory.full[at.stage].wait(at.phase), release(at.stage);
  }

  // Whether all of `Rows` rows from the tile's `row` on are its own, and not another tile's.
  template <int Rows>
  __device__ static bool owns(const Tile& tile, int row) {
    return row >= tile.head && row + Rows <= tile.rows;
  }

  // By one thread: sends a staged subtile of 64 columns, whose rows the tile owns, by TMA.
  __device__ __forceinline__ void store_subtile(const Tile& tile, uint32_t subtile, int row,
                                                int n) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint "
        "[%0, {%2, %3, 0}], [%1], %4;" ::"l"(&params.out),
        "r"(subtile), "r"(2 * n), "r"(tile.out_row + row), "l"(out_hint())
        : "memory");
  }

  // By `Threads` threads: stores those of a subtile's `Rows` rows that the tile owns.
  template <int Rows, int Threads>
  __device__ __forceinline__ void store_own_rows(const Tile& tile, uint32_t subtile, int row, int n,
                                                 int thread) const {
    const int column = n + thread % 8 * 8;
#pragma unroll 1
    for (int r = thread / 8; r < min(tile.rows - row, Rows); r += Threads / 8) {
      if (row + r < tile.head || column >= p.n) continue;
      store(
          static_cast<uint16_t*>(p.out.data) + (tile.out_row + row + r) * p.out_row_stride + column,
          load_shared<uint4>(subtile + swizzled(r, thread % 8 * 16)));
    }
  }

  // By each warp that follows the tiles, for i = 0, 1, ... until one has no rows.
  __device__ __forceinline__ Tile take_tile(uint32_t i) const {
    const uint32_t slot = i % kTileSlots;
    memory.tile_full[slot].wait(i / kTileSlots % 2);
    // The shuffles tell the compiler that all lanes agree.
    const int own = reinterpret_cast<const int*>(memory.tiles + slot)[lane_id() % 8];
    const auto field = [&](int index) { return __shfl_sync(~0u, own, index); };
    const Tile tile{field(0), field(1), field(2), field(3), field(4), field(5), field(6), field(7)};
    warp_arrive(memory.tile_empty[slot]);
    return tile;
  }

  // Whether that would not wait.
  __device__ __forceinline__ bool has_tile(uint32_t i) const {
    return __all_sync(~0u, memory.tile_full[i % kTileSlots].test_wait(i / kTileSlots % 2));
  }

  // Calls visit(tile, i) with the block's i-th.
  template <class Visit>
  __device__ __forceinline__ void for_each_tile(Visit visit) const {
#pragma unroll 1
    for (uint32_t i = 0;; ++i) {
      const Tile tile = take_tile(i);
      if (tile.rows == 0) return;
      visit(tile, i);
    }
  }
};

}  // namespace gmg::sm90::gemm
