// Messages between the blocks of a cluster.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "kernels/sm90/pipeline.cuh"

namespace gmg::sm90 {

// Writes `value` to the place of `slot` in block `rank`, and counts its bytes on that block's
// `received`. Unlike a cluster barrier, this needs no fence, and the sender may exit at once.
__device__ __forceinline__ void send(float4 value, float4* slot, Barrier& received, unsigned rank) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, "
      "[%1];" ::"r"(cute::set_block_rank(cute::cast_smem_ptr_to_uint(slot), rank)),
      "r"(cute::set_block_rank(cute::cast_smem_ptr_to_uint(&received), rank)), "f"(value.x),
      "f"(value.y), "f"(value.z), "f"(value.w)
      : "memory");
}

__device__ __forceinline__ void send(float value, float* slot, Barrier& received, unsigned rank) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %2, [%1];" ::"r"(
          cute::set_block_rank(cute::cast_smem_ptr_to_uint(slot), rank)),
      "r"(cute::set_block_rank(cute::cast_smem_ptr_to_uint(&received), rank)), "f"(value)
      : "memory");
}

}  // namespace gmg::sm90
