// The producer for FP8 operands that lie in runs of 128 of k, as Fp8Rows by column do. A stage is
// one run of both operands, with a scale for each of their rows.
#pragma once

#include "kernels/sm90/gemm/block.cuh"

namespace gmg::sm90::gemm {

template <class S>
struct RunProducer : Block<S> {
  using B = Block<S>;
  using B::memory, B::p, B::params;

  static void describe(Params& params, const Plan& plan) {
    const auto runs_of = [](const Operand& of) {
      return ByteMatrices{of.data, 128, of.rows, of.k / 128, 128, int64_t{of.rows} * 128};
    };
    const GemmSchedule& s = params.schedule;
    params.w = box_map(plan, runs_of(params.gemm.w), S::kWeightRows);
    for (int width = S::kStep; width <= s.tokens; width += S::kStep)
      params.x[width / 16 - 1] = box_map(plan, runs_of(params.gemm.x), width / s.cluster);
  }

  __device__ static int warps() { return 1; }
  __device__ void assist() const {}

  template <int Cluster>
  __device__ __forceinline__ void load_tile(const Tile& tile, PipelineState& at) const {
    const int width = round_up(tile.rows, S::kStep),
              first = Cluster == 1 ? 0 : blockIdx.y * width / 2;
    // Rows past an operand's end keep old scales, and are not stored.
    const int of_w = 2 * min(max(round_up(p.n, 32) - tile.n, 0), S::kWeightRows),
              of_x = 2 * round_up(tile.rows, 32);
#pragma unroll 1
    for (int run = tile.k_begin / 128; run < tile.k_end / 128; ++run, this->advance(at)) {
      Barrier& full = memory.full[at.stage];
      memory.empty[at.stage].wait(at.phase ^ 1);
      fence_proxy_async();  // after the consumers' loads
      if (!cute::elect_one_sync()) continue;
      auto* to = static_cast<uint8_t*>(__cvta_shared_to_generic(this->address(at)));
      full.arrive_and_expect_tx(128 * (S::kWeightRows + width) + of_w + of_x);
      load_box(params.w, full, to, 0, tile.n, run);
      B::template load_for_cluster<Cluster>(params.x[width / 16 - 1], full,
                                            this->address(at) + S::kWBytes + first * 128, 0,
                                            tile.row + first, run);
      load_bytes(p.x.block_scales() + run * p.x.scale_k_stride + tile.row / 2, full,
                 to + S::kXScalesAt, of_x);
      if (of_w > 0)
        load_bytes(p.w.block_scales() + run * p.w.scale_k_stride + tile.n / 2, full,
                   to + S::kScalesAt, of_w);
    }
  }

  __device__ __forceinline__ void load() const {
    PipelineState at;
    this->for_each_tile([&](const Tile& tile, uint32_t) {
      this->with_cluster([&]<int Cluster>() { load_tile<Cluster>(tile, at); });
    });
  }
};

// A stage holds w, its scales, x's scales and x.
template <class Shape>
struct Stage<RunProducer, Shape> : Shape {
  static constexpr Producer kProducer = Producer::kRuns;
  static constexpr bool kHasBlockScales = false;
  static constexpr int kScalesAt = Shape::kWBytes, kXScalesAt = kScalesAt + 1024,
                       kWBytes = kXScalesAt + 1024;
};

}  // namespace gmg::sm90::gemm
