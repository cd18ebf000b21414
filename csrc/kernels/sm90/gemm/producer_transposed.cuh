// The gathering producer for quantised weights whose rows are the sum's k, as in the backward pass.
#pragma once

#include "kernels/sm90/gemm/producer_gather.cuh"
#include "kernels/transposed_scales.h"

namespace gmg::sm90::gemm {

template <class S>
struct TransposedProducer : GatherProducer<S> {
  static void describe(Params& params, const Plan& plan) {
    params.w = box_map(plan, matrices_of(params.gemm.w), S::kStageK);
  }

  // By one thread.
  __device__ __forceinline__ static void load_weights(const Block<S>& block, const Tile& tile,
                                                      const PipelineState& at, int stage) {
    const Operand& w = block.p.w;
    const ScaleBlocks scales(w);
    Barrier& full = block.memory.full[at.stage];
    auto* to = static_cast<uint8_t*>(__cvta_shared_to_generic(block.address(at)));
    full.arrive_and_expect_tx(S::kScalesAt + scales.bytes());
#pragma unroll
    for (int box = 0; box < S::Format::kBits / 4; ++box) {
      load_box(block.params.w, full, to + box * S::kStageK * 128,
               tile.n / (8 / S::Format::kBits) + 128 * box, stage * S::kStageK,
               w.group_stride ? tile.group : 0);
    }
    load_bytes(w.scale + scales.offset(tile.group, tile.n, stage * S::kStageK), full,
               to + S::kScalesAt, scales.bytes());
  }
};

// A stage holds a line of 128 bytes for each k, in one box or two, then a block of scales, and x.
template <class Shape>
struct Stage<TransposedProducer, Shape> : Stage<GatherProducer, Shape> {
  static_assert(Shape::kWeightRows == ScaleBlocks::kColumns);
  static constexpr Producer kProducer = Producer::kTransposed;
  static constexpr Major kWMajor = Major::kRows;
  static constexpr bool kScaled = false, kCopiesScales = false, kMayHaveOddRows = false;
  static constexpr int kStageK = ScaleBlocks::kRows, kXBlocks = 2, kScalePitch = 0,
                       kScalesAt = kStageK * 256 * Shape::Format::kBits / 8,
                       kWBytes =
                           kScalesAt + (Shape::Format::kBits == 4 ? ScaleBlocks::kMaxBytes : 1024);
  static constexpr int kProducerRegisters = Shape::Format::kBits == 4 ? 56 : 40,
                       kConsumerRegisters = Shape::Format::kBits == 4 ? 224 : 232;
};

}  // namespace gmg::sm90::gemm
