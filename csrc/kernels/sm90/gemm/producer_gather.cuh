// The producer that gathers x's rows: one warp loads the weights by TMA, and two
// gather x and the scales by cp.async, since Hopper's TMA cannot gather. Gathered lines cannot be
// multicast either, so the two blocks of a cluster share w, and a tile is wide in that.
//
// A proxy fence must lie between cp.async's writes and wgmma's reads. The consumers and gather
// threads have no time for it, so the loader passes each gathered stage on, a few stages behind its
// loads.
#pragma once

#include "kernels/shared/device/l2_lines.cuh"
#include "kernels/shared/device/prefetch.cuh"
#include "kernels/sm90/gemm/gather.cuh"

namespace gmg::sm90::gemm {

template <class S>
struct GatherProducer : Block<S> {
  using B = Block<S>;
  using B::memory, B::p, B::s, B::params;
  static constexpr int kTileBoxes = S::kWeightRows / 64;

  // The first two of x's descriptors are free, and serve w's scales.
  static void describe(Params& params, const Plan& plan) {
    const auto describe_one = [&](const Operand& w, CUtensorMap& values, CUtensorMap& scales) {
      const bool even_only = params.schedule.copies_odd_rows;
      ByteMatrices rows = matrices_of(w);
      rows.rows >>= even_only, rows.row_stride <<= even_only;
      rows.l2_promotion = params.schedule.w_promotion;
      values = box_map(plan, rows, 64 >> even_only, S::kLineBytes, true);
      if (!params.schedule.loads_scales) return;
      const int64_t row = w.scale_groups.row_bytes;
      scales =
          box_map(plan, {w.scale, row, w.rows, w.groups, row, w.rows * row}, 64, S::kScalePitch);
    };
    const Operand& w = params.gemm.w;
    describe_one(w.stack(), params.w, params.x[0]);
    if (w.appends()) describe_one(w.last(), params.appended_w, params.x[1]);
  }

  __device__ static int warps() { return 3; }

  // A tile's first stage of a row, and the one after its last.
  __device__ static int2 stage_range(const Tile& tile) {
    return {int(uint32_t(tile.k_begin) / S::kStageK),
            int(ceil_div(uint32_t(tile.k_end), uint32_t{S::kStageK}))};
  }

  struct Progress {
    PipelineState loaded, passed;
    uint32_t between = 0;
  };

  __device__ __forceinline__ void pass_on(PipelineState& at) const {
    memory.landed[at.stage].wait(at.phase);
    fence_proxy_async();
    if (cute::elect_one_sync()) memory.full[at.stage].arrive();
    this->advance(at);
  }

  // They start at odd multiples of 8 bytes, which TMA cannot load. What lies outside the weights
  // keeps its old codes: those are finite, and multiply zeros or are not stored.
  __device__ __forceinline__ void copy_odd_rows(const Tile& tile, const PipelineState& at,
                                                int stage) const {
    constexpr int kLanes = S::kLineBytes / 8, kRows = 2 * 32 / kLanes;  // of a line; of a step
    const uint32_t lane = thread_number() % 32, own = lane / kLanes * 2 + 1,
                   stride = p.w.row_stride;
    const int byte = S::kLineBytes * stage + lane % kLanes * 8;
    const auto place = [&](uint32_t row, uint32_t chunk) {
      return chunk_offset<S::kLineBytes>(line_of(row, true), chunk);
    };
    const uint32_t first = place(own, lane % kLanes / 2) + lane % 2 * 8;
#pragma unroll 1
    for (int box = 0; box < kTileBoxes; ++box) {
      const int row = first_row(*this, tile, box) + own, left = 2 * byte < p.k ? p.n - row : 0;
      const uint8_t* from = indexed(p.w.values_of(tile.group) + byte, row, stride);
      const uint32_t to = this->address(at) + 64 * box * S::kLineBytes;
#pragma unroll
      for (int i = 0; i < 64; i += kRows) {
        copy8_if(i < left, to + (first ^ place(i % 16, 0)) + place(i / 16 * 16, 0),
                 indexed(from, i, stride));
      }
    }
    arrive_after_copies(raw(memory.full[at.stage]));
    __syncwarp();
  }

  __device__ bool keeps_row_starts() const {
    return S::kConsumers == Consumers::kQuartered && s.keeps_row_starts;
  }

  // The two lines of each row that the first stage brought. They would else outlast the kernel, and
  // leave less of L2 to later ones.
  __device__ __forceinline__ void release_row_starts(const Tile& tile) const {
    const uint8_t* values = p.w.values_of(tile.group);
#pragma unroll
    for (int i = 0; i < 2 * kTileBoxes; ++i) {
      const int row = min(first_row(*this, tile, i / 2) + i % 2 * 32 + int(lane_id()), p.n - 1);
      const uint8_t* start = indexed(values, row, p.w.row_stride);
      release_line(start), release_line(start + kL2LineBytes);
    }
  }

  // Each block of a cluster loads half of the boxes for both.
  template <int Cluster>
  __device__ __forceinline__ void load_tile(const Tile& tile, Progress& progress) const {
    constexpr int kBoxes = kTileBoxes / Cluster;
    const int matrix = p.w.group_stride ? p.w.index_of(tile.group) : 0,
              first = Cluster == 1 ? 0 : kBoxes * blockIdx.y;
    const bool with_scales = S::kFourBit && s.loads_scales, even_only = this->has_odd_rows();
    int rows[kBoxes];
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) rows[box] = first_row(*this, tile, first + box);
    PipelineState& at = progress.loaded;
    // Stage i, and with two `Stages` the one before it, box by box.
    const auto load = [&]<int Stages>(int i) {
      const PipelineState before{at.stage > 0 ? at.stage - 1 : s.stages - 1};
#pragma unroll
      for (int j = 0; j < Stages * kBoxes; ++j) {
        const int box = j / Stages, back = Stages - 1 - j % Stages;
        const PipelineState& to = back ? before : at;
        if (box == 0)
          memory.full[to.stage].arrive_and_expect_tx((with_scales ? S::kXScalesAt : S::kScalesAt) -
                                                     even_only * S::kScalesAt / 2);
        B::template load_for_cluster<Cluster>(
            params.w_for(tile.group), memory.full[to.stage],
            this->address(to) + (first + box) * 64 * S::kLineBytes,
            S::kWMajorK ? (i - back) * S::kLineBytes : 2 * rows[box],
            S::kWMajorK ? rows[box] >> even_only : i * S::kStageK, matrix,
            keeps_row_starts() && i == 0 ? B::Hint::EVICT_LAST : this->w_hint());
      }
#pragma unroll
      for (int box = 0; box < kBoxes && with_scales; ++box) {
        load_box(
            params.x[p.w.is_appended(tile.group)], memory.full[at.stage],
            __cvta_shared_to_generic(this->address(at) + S::kScalesAt + box * 64 * S::kScalePitch),
            S::Format::scale_byte(p.w.scale_groups, i * S::kStageK) & ~15, rows[box],
            p.w.index_of(tile.group));
      }
    };
    const bool in_twos = Cluster == 1 && S::kWMajorK && !S::kFourBit && !S::kFp8 && s.loads_in_twos;
#pragma unroll 1
    for (auto [i, end] = stage_range(tile); i < end; ++i, this->advance(at)) {
      memory.empty[at.stage].wait(at.phase ^ 1);
      if constexpr (S::kDequantizes) fence_proxy_async();  // after the consumers' loads
      if constexpr (S::kProducer == Producer::kTransposed) {
        if (cute::elect_one_sync()) S::template Loads<S>::load_weights(*this, tile, at, i);
      } else if (in_twos && (i | 1) < end) {
        if (i % 2 == 1 && cute::elect_one_sync()) load.template operator()<2>(i);
      } else if (cute::elect_one_sync()) {
        load.template operator()<1>(i);
      }
      if constexpr (S::kMayHaveOddRows) {
        if (even_only) [[unlikely]]
          copy_odd_rows(tile, at, i);
      }
      // A consumer may want the next stage before it frees one, so at most stages - 2 can wait.
      if (progress.between < (s.stages - 1) / 2) {
        ++progress.between;
      } else {
        pass_on(progress.passed);
      }
    }
  }

  __device__ __forceinline__ void load() const {
    Progress progress;
    this->for_each_tile([&](const Tile& tile, uint32_t i) {
      if constexpr (S::kDequantizes) {  // such blocks form no clusters
        load_tile<1>(tile, progress);
        if (keeps_row_starts()) release_row_starts(tile);
      } else {
        this->with_cluster([&]<int Cluster>() { load_tile<Cluster>(tile, progress); });
      }
      // This tile's last stages must not wait for a next one that is slow to come.
#pragma unroll 1
      for (; progress.between > 0 && !this->has_tile(i + 1); --progress.between)
        pass_on(progress.passed);
    });
    if (cute::elect_one_sync()) prefetch_share(p.next);
#pragma unroll 1
    for (; progress.between > 0; --progress.between) pass_on(progress.passed);
  }

  // A tile with the tokens of the rows that this warp gathers, spread over its lanes.
  struct Rows {
    static constexpr int kEach = ceil_div(S::kTokens, kAssistThreads);
    Tile tile;
    int tokens[kEach];

    __device__ static int row_of(int i) {
      return threadIdx.x % kAssistThreads / 32 * 4 + lane_id() % 4 + lane_id() / 4 * 8 +
             kAssistThreads * i;
    }
  };

  // Where TMA does not load them, a gather thread copies the scales of one row in each box. Beside
  // the consumers these warps issue slowly, so a stage must take few instructions.
  struct GroupScaleCopier {
    const Operand& w;
    const int group;
    // Within the expert. The rows are multiples of 8 apart, and so equally far off alignment.
    uint32_t starts[kTileBoxes];

    __device__ __forceinline__ GroupScaleCopier(const B& block, const Rows& rows)
        : w(block.p.w), group(rows.tile.group) {
      const int own = threadIdx.x % kAssistThreads;
#pragma unroll
      for (int box = 0; box < kTileBoxes; ++box)
        starts[box] = min(first_row(block, rows.tile, box) + own, w.rows - 8 + own % 8) *
                      w.scale_groups.row_bytes;
    }

    __device__ __forceinline__ void copy(uint32_t to, int stage) const {
      const ScaleGroups& groups = w.scale_groups;
      const int byte = S::Format::scale_byte(groups, stage * S::kStageK),
                span = groups.span(S::kStageK), first = byte - (starts[0] + byte) % 4;
      const uint8_t* from = w.scale_bytes_of(group) + first;
      to += threadIdx.x % kAssistThreads * S::kScalePitch;
      if (byte + span <= groups.row_bytes) [[likely]] {
        // A row's words follow one another, since L1 has no room for all rows' lines.
        return with_width<4, S::kScalePitch, 4>(span, [&]<int Span>() {
#pragma unroll
          for (int box = 0; box < kTileBoxes; ++box) {
#pragma unroll
            for (int i = 0; i < Span; i += 4)
              copy4(to + 64 * box * S::kScalePitch + i, indexed(from, starts[box], 1) + i, true);
          }
        });
      }
      // Bytes past the row's end become zeros: the next row's could turn a zero into NaN.
#pragma unroll
      for (int box = 0; box < kTileBoxes; ++box) {
#pragma unroll 1
        for (int i = 0; i < span; i += 4) {
          const int bytes = min(max(groups.row_bytes - first - i, 0), 4);
          copy4_first(to + 64 * box * S::kScalePitch + i,
                      indexed(from + (bytes > 0 ? i : 0), starts[box], 1), bytes);
        }
      }
    }
  };

  // Likewise for FP8 weights, whose boxes may straddle two blocks.
  struct Fp8ScaleCopier {
    const float* expert;
    uint32_t starts[4];

    __device__ __forceinline__ Fp8ScaleCopier(const B& block, const Rows& rows) {
      const Tile& tile = rows.tile;
      const Operand& w = block.p.w;
      expert = w.block_scale(tile.group, 0, 0);
#pragma unroll
      for (int box = 0; box < 4; ++box) {
        const int row =
            min(first_row(block, tile, box) + int(threadIdx.x % kAssistThreads), w.rows - 1);
        starts[box] = w.block_scale(tile.group, row, 0) - expert;
      }
    }

    __device__ __forceinline__ void copy(uint32_t to, int stage) const {
#pragma unroll
      for (int box = 0; box < 4; ++box)
        copy4(to + (64 * box + threadIdx.x % kAssistThreads) * S::kScalePitch,
              indexed(expert + stage, starts[box], 4), true);
    }
  };

  // For FP8 by FP8: x's scales of the tile's rows, and then those of w's two halves.
  struct BlockScaleCopier {
    const Operand& x;
    const Rows& rows;
    const float* w = nullptr;

    __device__ __forceinline__ BlockScaleCopier(const B& block, const Rows& rows)
        : x(block.p.x), rows(rows) {
      const Operand& weights = block.p.w;
      const int half = threadIdx.x % kAssistThreads;
      if (half < 2 && weights.scale)
        w = weights.block_scale(rows.tile.group,
                                min(first_row(block, rows.tile, 2 * half), weights.rows - 1), 0);
    }

    __device__ __forceinline__ void copy(uint32_t to, int stage) const {
#pragma unroll
      for (int i = 0; i < Rows::kEach; ++i)
        copy4(to + 4 * Rows::row_of(i),
              indexed(x.block_scales() + rows.tile.group * x.scale_group_stride +
                          stage * x.scale_k_stride,
                      rows.tokens[i], 4 * x.scale_row_stride),
              true);
      if (w) copy4(to + 4 * (S::kTokens + threadIdx.x % kAssistThreads), w + stage, true);
    }
  };

  using ScaleCopier =
      std::conditional_t<S::Format::kBits != 8, GroupScaleCopier,
                         std::conditional_t<S::kFp8, BlockScaleCopier, Fp8ScaleCopier>>;

  // Eight lanes copy a line. Those past the tile's rows keep what they hold, since rows do not mix.
  // The copies of a stage must follow one another without a branch, or two warps cannot keep up.
  template <int Width>
  __device__ __forceinline__ void gather_tile(const Rows& rows, PipelineState& at) const {
    const Tile& tile = rows.tile;
    const int own_row = threadIdx.x % kAssistThreads / 8, own_byte = threadIdx.x % 8 * 16;
    const bool all = tile.rows > Width - 16;
    uint32_t starts[Width / 8];  // in units of 16 bytes, which serves 64 GiB
#pragma unroll
    for (int i = 0; i < Width / 8; ++i)
      starts[i] = __shfl_sync(~0u, rows.tokens[i / 8] * (uint32_t(p.x.row_stride) / 16),
                              lane_id() / 8 + i % 8 * 4);
    [[maybe_unused]] const ScaleCopier scales{*this, rows};
    const uint32_t own = S::kWBytes + swizzled(own_row, own_byte);
#pragma unroll 1
    for (auto [stage, end] = stage_range(tile); stage < end; ++stage, this->advance(at)) {
      const int byte = stage * S::kXBlocks * 128 + own_byte,
                left = p.x.k * sizeof(typename S::Element) - byte;
      const uint8_t* from = p.x.data + byte;
      const uint32_t to = this->address(at) + own;
      memory.empty[at.stage].wait(at.phase ^ 1);
#pragma unroll
      for (int i = 0; i < Width / 8; ++i) {
        const uint8_t* line = indexed(from, starts[i], 16);
#pragma unroll
        for (int block = 0; block < S::kXBlocks; ++block) {
          copy16_if(i < Width / 8 - 2 || all, to + (block * s.tokens + 8 * i) * 128,
                    line + 128 * block, left > 128 * block);
        }
      }
      if constexpr (S::kCopiesScales) {
        if ((S::kFp8 && !S::kFourBit) || (p.w.scale && !s.loads_scales))
          scales.copy(this->address(at) + S::kScalesAt, stage);
      }
      if (S::kFp8 && S::kFourBit && stage + 1 == end) {
#pragma unroll
        for (int i = 0; i < Rows::kEach; ++i)
          copy4(this->address(at) + S::kXScalesAt + 4 * Rows::row_of(i),
                p.x.row_scale + rows.tokens[i], true);
      }
      arrive_after_copies(raw(memory.landed[at.stage]));
    }
  }

  __device__ __forceinline__ Rows take_rows(uint32_t i) const {
    const int* tokens = p.x.gather;
    Rows rows{this->take_tile(i)};
#pragma unroll
    for (int j = 0; j < Rows::kEach; ++j) {
      const int row = rows.tile.row + min(Rows::row_of(j), rows.tile.rows - 1);
      rows.tokens[j] = load_token(tokens + row, tokens && rows.tile.rows > 0, row);
    }
    return rows;
  }

  // If the scheduler has the next tile ready, its tokens are on their way while this one is
  // gathered.
  __device__ __forceinline__ void assist() const {
    PipelineState at;
    Rows pending{};
    uint32_t count = 0;
    for (bool more = true; more;) {
      Rows next{};
      if (pending.tile.rows == 0 || this->has_tile(count))
        next = take_rows(count++), more = next.tile.rows > 0;
      if (pending.tile.rows > 0) {
        with_width<32, round_up(S::kTokens, 32), 32>(
            pending.tile.rows, [&]<int Width>() __attribute__((always_inline)) {
              gather_tile<std::min(Width, S::kTokens)>(pending, at);
            });
      }
      pending = next;
    }
    wait_for_all_copies();
  }
};

// A tile has its weights in boxes of 64 rows. A stage holds those, their scales or x's, and then
// blocks of x with lines of 128 bytes.
template <class Shape>
struct Stage<GatherProducer, Shape> : Shape {
  using F = typename Shape::Format;
  static constexpr Producer kProducer = Producer::kGather;
  static constexpr Major kXMajor = Major::kK;
  static constexpr bool kGathers = true, kScaled = Shape::kDequantizes, kFourBit = F::kBits == 4;
  // With few rows, or rows in FP8, there is room for lines of 128 bytes of 4-bit weights, which
  // take TMA half as many requests.
  static constexpr bool kLongLines = kFourBit && (Shape::kTokens <= 64 || Shape::kFp8);
  // Such a line's scales then leave no room for an offset, but in the format's ragged form.
  static constexpr bool kNeedsAlignedScales = kLongLines && F::kGroupK == 16 && !F::kRagged;
  static constexpr bool kMayHaveOddRows =
      kFourBit && !Shape::kFp8 && !kNeedsAlignedScales && HasRaggedForm<F>;
  static constexpr bool kCopiesScales = F::kBits < 16 && !kNeedsAlignedScales;
  static constexpr int kStageK = kLongLines      ? 256
                                 : F::kBits < 16 ? 128
                                                 : Shape::kStageK,
                       kXBlocks = kStageK / Shape::kStageK, kLineBytes = kStageK * F::kBits / 8;
  // The place of a weight row's scales. Scale groups come in whole words or in chunks of 16 bytes,
  // so they may lie some way into it.
  static constexpr int kScalePitch = !kFourBit                        ? 4
                                     : F::kRagged                     ? 20
                                     : F::kFloatScales && !kLongLines ? 32
                                                                      : 16;
  // With 4 bits by FP8, a tile's last stage also brings the scales of x's rows.
  static constexpr int kScalesAt = Shape::kWeightRows * kLineBytes,
                       kXScalesAt =
                           kScalesAt + (F::kBits < 16 ? Shape::kWeightRows * kScalePitch : 0),
                       kWBytes = kXScalesAt + (kFourBit && Shape::kFp8 ? 1024 : 0);
  static constexpr int kArrivals = 2, kLandings = kAssistThreads;
  static constexpr int kProducerRegisters = 56,
                       kConsumerRegisters = Shape::kConsumerWarps == 16 ? 104 : 224;
};

}  // namespace gmg::sm90::gemm
