// The main loop for FP8 with block scales and many rows a group.
//
// Here x is wgmma's A. As B, a thread would need a scale for every fourth row in each stage, and
// fetching those takes a third of shared memory's bandwidth. The price is tiles in steps of 64
// rows. Each of three warpgroups takes 64, so that two keep the tensor cores busy while one scales.
//
// Beside wgmma a warp issues an instruction only about every other clock, and scaling alone takes
// half of those. So each instruction of a stage counts, in any warp, and all that can wait is done
// while a product is under way: branches, the next scales and tile, and the last tile's result.
#pragma once

#include "kernels/sm90/gemm/block.cuh"

namespace gmg::sm90::gemm {

template <class S>
struct Fp8BlockMainloop : Block<S> {
  using B = Block<S>;
  using B::memory, B::p, B::s;
  static constexpr int kColumns = kFp8Block;
  static constexpr int kScaleStep = 4 * B::kScalePitch;

  const int warpgroup, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const typename S::template Epilogue<S> epilogue{*this, warp};
  const uint32_t own_scales =
      kept(cute::cast_smem_ptr_to_uint(memory.block_scales) + threadIdx.x / 4 * 8);
  // What Block would work out again in each stage.
  const uint32_t first_operand = __shfl_sync(~0u, this->operand_address({}), 0),
                 operand_step = __shfl_sync(~0u, s.stage_bytes / 16, 0),
                 peer_empty = kept(cute::set_block_rank(cute::cast_smem_ptr_to_uint(memory.empty),
                                                        lane_id() % s.cluster));
  PipelineState at{};
  uint32_t place_of_scales = 0;
  float sum[kColumns / 2] = {}, product[1][kColumns / 2] = {};

  __device__ __forceinline__ void start() {
    // Where ptxas can see that a product overwrites its registers, it moves them about and spills.
    const bool never = s.stages == 0;
    this->wait_for(at);
    const uint32_t stage = first_operand + at.stage * operand_step;
    start_product<typename S::Element, kColumns, true, true>(
        product, stage + (S::kWBytes + warpgroup * kBoxBytes) / 16, stage, never);
  }

  // Adds the product that is under way to the sums. `scales` is an offset in `block_scales`.
  __device__ __forceinline__ void add(uint32_t scales) {
    const auto two = load_shared<float2>(own_scales + scales);
    const uint32_t used = at.stage;
    this->advance(at);
    cute::warpgroup_wait<0>();
    if (lane_id() < s.cluster)  // as release() does
      asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(peer_empty + 8 * used)
                   : "memory");
    add_scaled(sum, product[0], two.x, two.y);
  }

  __device__ __forceinline__ void add_and_start(int count, uint32_t& scales) {
#pragma unroll 1
    for (const uint32_t end = scales + count * kScaleStep; scales != end; scales += kScaleStep)
      add(scales), start();
  }

  // Finishes a tile whose first product is under way, and returns the tile of that `number`. The
  // warpgroups send the `staged` result at different stages, since loads would queue behind it all.
  __device__ __forceinline__ Tile multiply(int stages, const Tile& staged, uint32_t number) {
    const int before_sending = min(1 + 2 * warpgroup, stages - 1);
    uint32_t scales = this->take_batch(place_of_scales);
    add_and_start(before_sending, scales);
    epilogue.send(staged);
#pragma unroll 1
    for (int left = stages - 1 - before_sending, batch = B::kBatch - before_sending;;
         batch = B::kBatch) {
      add_and_start(min(batch, left), scales);
      if ((left -= batch) < 0) break;
      scales = this->take_batch(place_of_scales);
    }
    const Tile next = this->take_tile(number);
    add(scales);
    return next;
  }

  // For a warpgroup that has none of the tile's rows.
  __device__ __forceinline__ void pass(int stages) {
#pragma unroll 1
    for (int i = 0; i < stages; ++i, this->advance(at)) {
      if (i % B::kBatch == 0) this->take_batch(place_of_scales);
      this->wait_for(at), this->release(at.stage);
    }
  }

  __device__ __forceinline__ void run() {
    Tile last{}, next = this->take_tile(0);
#pragma unroll 1
    for (uint32_t number = 1;; ++number) {
      const Tile tile = next;
      const int stages = B::stages_of(tile);
      if (64 * warpgroup < tile.rows && stages > 0) {
        start(), epilogue.stage(last, sum);
        next = multiply(stages, last, number);
      } else {
        epilogue.stage(last, sum), epilogue.send(last);
        if (tile.rows == 0) break;
        pass(stages);
        next = this->take_tile(number);
      }
      last = tile;
    }
    cute::tma_store_wait<0>();
  }
};

}  // namespace gmg::sm90::gemm
