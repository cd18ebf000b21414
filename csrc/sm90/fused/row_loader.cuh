// Filling the ring where the groups split the rows: one warp loads the weights by TMA, and two gather
// x and the scales by cp.async, since Hopper's TMA cannot gather.
#pragma once

#include "sm90/fused/block.cuh"

namespace gmg::sm90::fused {

template <class S>
struct RowLoader : Block<S> {
  using B = Block<S>;
  using B::memory, B::p, B::s, B::params, typename B::Position;

  // Each block of a cluster loads two of the boxes for both.
  __device__ __forceinline__ void load_stages() const {
    Position at;
    this->for_each_tile([&](const Tile& tile, uint32_t) {
      const int matrix = p.w.group_stride ? tile.group : 0;
      const int rows[] = {first_row(*this, tile, 0), first_row(*this, tile, 1), first_row(*this, tile, 2), first_row(*this, tile, 3)};
      const bool with_scales = bits_of(S::kFormat) == 4 && s.loads_scales && !(s.lab & 2);
#pragma unroll 1
      for (int i = 0, stages = B::stages_of(tile); i < stages; ++i, this->advance(at)) {
        memory.empty[at.stage].wait(at.phase ^ 1);
        if (!cute::elect_one_sync()) continue;
        Barrier& full = memory.full[at.stage];
        full.arrive_and_expect_tx(s.lab & 16 ? 0 : with_scales ? S::kWBytes : S::kScalesAt);
        if (s.lab & 16) continue;
#pragma unroll
        for (int box = 0; box < 4; ++box) {
          const uint32_t to = this->address(at) + box * 64 * S::kLineBytes;
          if constexpr (S::kDecodes) {
            load_box(params.w, full, __cvta_shared_to_generic(to), i * S::kLineBytes, rows[box], matrix, this->w_hint());
          } else if (s.cluster == 1 || box / 2 == blockIdx.y) {
            this->load_for_cluster(params.w, full, to, p.w.k_major ? i * 128 : 2 * rows[box],
                                   p.w.k_major ? rows[box] : i * S::kStageK, matrix, this->w_hint());
          }
        }
#pragma unroll
        for (int box = 0; box < 4 && with_scales; ++box) {
          load_box(params.x[0], full, __cvta_shared_to_generic(this->address(at) + S::kScalesAt + box * 64 * kFragmentScaleBytes),
                   i * kStageScales<S::kFormat> & ~15, rows[box], tile.group, this->w_hint());
        }
      }
    });
  }

  // Where TMA does not load them, a gatherer copies the scales of one row in each box.
  struct Fp4ScaleCopier {
    const B& block;
    const Tile& tile;

    // Bytes past the row's end become zeros: the next row's could turn a zero into NaN.
    __device__ __forceinline__ void copy(uint32_t to, int stage) const {
      constexpr int kStep = kStageScales<S::kFormat>;
      const Weights& w = block.p.packed;
      const int row_bytes = w.k / values_per_scale(S::kFormat), thread = thread_number() % kGatherers;
      const uint8_t* from = w.scale + int64_t{tile.group} * w.n * row_bytes + stage * kStep;
#pragma unroll 1
      for (int i = 0; i < kStep + (row_bytes % 4 > 0); i += 4) {
#pragma unroll
        for (int box = 0; box < 4; ++box) {
          const int start = min(first_row(block, tile, box) + thread, w.n - 1) * row_bytes,
                    left = row_bytes - stage * kStep - i + (start & 3);
          copy4_first(to + (64 * box + thread) * kFragmentScaleBytes + i,
                      indexed(from, left > 0 ? (start + i) & ~3 : 0, 1), min(max(left, 0), 4));
        }
      }
    }
  };

  // Likewise for FP8 weights, whose boxes may straddle two blocks.
  struct Fp8ScaleCopier {
    const float* expert;
    uint32_t starts[4];

    __device__ __forceinline__ Fp8ScaleCopier(const B& block, const Tile& tile) {
      const Weights& w = block.p.packed;
      expert = w.block_scale(tile.group, 0, 0);
#pragma unroll
      for (int box = 0; box < 4; ++box) {
        const int row = min(first_row(block, tile, box) + int(threadIdx.x % kGatherers), w.n - 1);
        starts[box] = w.block_scale(tile.group, row, 0) - expert;
      }
    }

    __device__ __forceinline__ void copy(uint32_t to, int stage) const {
#pragma unroll
      for (int box = 0; box < 4; ++box)
        copy4(to + (64 * box + threadIdx.x % kGatherers) * kFragmentScaleBytes, indexed(expert + stage, starts[box], 4), true);
    }
  };

  // For FP8 by FP8: x's scales of the tile's rows, and then those of w's two halves.
  struct BlockScaleCopier {
    const grouped::Params& params;
    const float* w;
    uint32_t token[2];

    __device__ __forceinline__ BlockScaleCopier(const B& block, const Tile& tile) : params(block.params) {
      const Fusion& fusion = fusion_of(block);
      const int thread = threadIdx.x % kGatherers;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        token[i] = __ldcg(fusion.token + tile.row + min(thread + i * kGatherers, tile.rows - 1));
      }
      const int row = min(first_row(block, tile, thread % 2 * 2), block.p.n - 1);
      w = thread < 2 && fusion.weights.scale ? fusion.weights.block_scale(tile.group, row, 0) : nullptr;
    }

    __device__ __forceinline__ void copy(uint32_t to, int stage) const {
      to += threadIdx.x % kGatherers * 4;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Scales& x = params.gemm.x_blocks;
        copy4(to + 4 * kGatherers * i, indexed(x.data + stage * x.k_stride, token[i], 4 * x.row_stride), true);
      }
      if (w) copy4(to + 4 * S::kTokens, w + stage, true);
    }
  };

  using ScaleCopier = std::conditional_t<S::kFp8, BlockScaleCopier,
      std::conditional_t<S::kFormat == WeightFormat::kFp8, Fp8ScaleCopier, Fp4ScaleCopier>>;

  // Eight lanes copy a line. Those past the tile's rows keep what they hold, since rows do not mix.
  // The copies of a stage must follow one another without a branch, or two warps cannot keep up.
  template <int Rows>
  __device__ __forceinline__ void gather_tile(const Tile& tile, Position& at) const {
    const int own_row = threadIdx.x % kGatherers / 8, own_byte = threadIdx.x % 8 * 16;
    const int* tokens = fusion_of(*this).token;
    const bool all = tile.rows > Rows - 16;
    uint32_t starts[Rows / 8];  // in units of 16 bytes, which serves 64 GiB
#pragma unroll
    for (int i = 0; i < Rows / 8; ++i) {
      starts[i] = tile.row + min(own_row + 8 * i, tile.rows - 1);
      if (tokens) starts[i] = __ldcg(tokens + starts[i]);
    }
    [[maybe_unused]] const ScaleCopier scales{*this, tile};
#pragma unroll
    for (uint32_t& start : starts) start *= uint32_t(p.x.row_stride) / 16;
    const uint32_t own = S::kWBytes + swizzled(own_row, own_byte);
#pragma unroll 1
    for (int stage = 0, stages = B::stages_of(tile); stage < stages; ++stage, this->advance(at)) {
      const int byte = stage * S::kXBlocks * 128 + own_byte, left = p.k * sizeof(typename S::Element) - byte;
      const uint8_t* from = p.x.data + byte;
      const uint32_t to = this->address(at) + own;
      memory.empty[at.stage].wait(at.phase ^ 1);
      if (!(s.lab & 4)) {
#pragma unroll
      for (int i = 0; i < Rows / 8; ++i) {
        const uint8_t* line = indexed(from, starts[i], 16);
#pragma unroll
        for (int block = 0; block < S::kXBlocks; ++block) {
          copy16_if(i < Rows / 8 - 2 || all, to + (block * s.tokens + 8 * i) * 128, line + 128 * block, left > 128 * block);
        }
      }
      }
      if constexpr (S::kFp8 || S::kDecodes) {
        if (S::kFp8 || (p.packed.scale && !s.loads_scales)) scales.copy(this->address(at) + S::kScalesAt, stage);
      }
      arrive_after_copies(raw(memory.full[at.stage]));
    }
  }

  __device__ __forceinline__ void gather_stages() const {
    Position at;
    this->for_each_tile([&](const Tile& tile, uint32_t) __attribute__((always_inline)) {
      grouped::with_width<32, round_up(S::kTokens, 32), 32>(tile.rows, [&]<int Rows>() __attribute__((always_inline)) { gather_tile<std::min(Rows, S::kTokens)>(tile, at); });
    });
    wait_for_all_copies();
  }
};

}  // namespace gmg::sm90::fused
