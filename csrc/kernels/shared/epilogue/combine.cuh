// The weighted sum of a token's slots, in their order, which makes the layer's bits repeatable.
#pragma once

#include "kernels/shared/device/array.cuh"

#include "kernels/shared/device/sync.cuh"
#include "kernels/shared/epilogue/arithmetic.cuh"
#include "kernels/skinny_gemm.h"

namespace gmg {

struct SlotSum {
  const SkinnyGemm& down;
  int token;
  // Lane j holds those of the token's j-th slot. They are read past L1, like the slots' results,
  // because a kernel that is still running may have written them.
  bool live = false;
  float weight = 0.f;

  // By whole warps.
  __device__ __forceinline__ SlotSum(const SkinnyGemm& down, int token) : down(down), token(token) {
    const int place = threadIdx.x % 32, slot = token * down.slots.rule.top_k + place;
    if (place >= down.slots.rule.top_k) return;
    live = __ldcg(down.table.expert + slot) >= 0;
    weight = down.weight_on_input ? 1.f : __ldcg(down.table.weight + slot);
  }

  // By whole warps. Each lane writes four columns of 16 bits from `column` on, those below `end`.
  __device__ __forceinline__ void write(const Array& out, int column, int end) const {
    const int top_k = down.slots.rule.top_k;
    const float* rows = static_cast<const float*>(down.out.data) +
                        int64_t{token} * top_k * down.out_stride + column;
    const uint32_t live_places = __ballot_sync(~0u, live);
    uint16_t* to = static_cast<uint16_t*>(out.data) + int64_t{token} * down.weights.rows + column;
    float4 shared{};
    float gate = 1.f, total[4] = {};
    if (down.slots.shared && column < end) {
      const int64_t later = down.slots.routed_slots() + token - token * top_k;
      shared = __ldcg(reinterpret_cast<const float4*>(rows + later * down.out_stride));
      if (down.table.gates) gate = __ldcg(down.table.gates + token);
    }
    if (down.accumulates) [[unlikely]] {
      const auto held = [&](int i) {
        return column + i < end ? read_float({to, out.dtype}, i) : 0.f;
      };
      shared = {held(0), held(1), held(2), held(3)};
    }
#pragma unroll 1
    for (int first = 0; first < top_k; first += 8) {
      float4 parts[8] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (live_places >> (first + i) & 1 && column < end) {
          parts[i] =
              __ldcg(reinterpret_cast<const float4*>(rows + int64_t{first + i} * down.out_stride));
        }
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float factor = __shfl_sync(~0u, live ? weight : 0.f, first + i);
        total[0] += factor * parts[i].x, total[1] += factor * parts[i].y;
        total[2] += factor * parts[i].z, total[3] += factor * parts[i].w;
      }
    }
    total[0] += gate * shared.x, total[1] += gate * shared.y;
    total[2] += gate * shared.z, total[3] += gate * shared.w;
    const auto bits = bit_cast<uint64_t>(rounded<2>(total, out.dtype == DType::kFloat16));
    if (column + 4 <= end && reinterpret_cast<uintptr_t>(to) % 8 == 0) return store(to, bits);
#pragma unroll 1
    for (int i = 0; i < min(end - column, 4); ++i) to[i] = bits >> 16 * i;
  }
};

// With one token, the last slot to finish the columns [begin, end) adds up all slots. No block
// waits. `Threads` threads call this together, after they have written their slot's result.
template <int Threads>
__device__ __forceinline__ void sum_if_last(const SlotSum& slots, int row_block, int begin, int end,
                                            int thread) {
  const SkinnyGemm& p = slots.down;
  sync_threads<Threads>();
  int arrived = -2;
  if (thread == 0) {
    asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;"
                 : "=r"(arrived)
                 : "l"(p.table.counters + counter::kSums + row_block)
                 : "memory");
  }
  if (!any_of_threads<Threads>(arrived == p.slots.places() - 2)) return;
#pragma unroll 1
  for (int column = begin + thread / 32 * 128; column < end; column += 4 * Threads) {
    slots.write(p.layer_out, column + thread % 32 * 4, end);
  }
}

}  // namespace gmg
