// Barriers, pipeline positions and the 128-byte swizzle, for warp-specialised kernels.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90_tma.hpp>

namespace gmg::sm90 {

// CUTLASS's mbarrier, across whose waits and arrivals the compiler may move no access to memory.
struct Barrier : cutlass::arch::ClusterTransactionBarrier {
  __device__ __forceinline__ void wait(uint32_t phase) const {
    ClusterTransactionBarrier::wait(phase);
    asm volatile("" ::: "memory");
  }

  template <class... Target>
  __device__ __forceinline__ void arrive(Target... target) const {
    asm volatile("" ::: "memory");
    ClusterTransactionBarrier::arrive(target...);
  }
};

// TMA and wgmma reach shared memory through the async proxy; loads, stores and cp.async through the
// generic one. Barriers alone do not order the second kind before the first: this fence must lie
// between them, also where TMA overwrites what was only read.
__device__ __forceinline__ void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// One role's position in a pipeline of stages.
struct PipelineState {
  uint32_t stage = 0, phase = 0;

  __device__ __forceinline__ void advance(int stages) {
    if (++stage == stages) stage = 0, phase ^= 1;
  }
};

// The same where the number of stages is a constant.
template <int Stages>
struct FixedState {
  int stage = 0;
  uint32_t phase = 0;

  __device__ __forceinline__ void advance() {
    if (++stage == Stages) stage = 0, phase ^= 1;
  }
};

// threadIdx.x, afresh. What follows from it would otherwise be worked out once, and held in
// registers that are needed.
__device__ __forceinline__ uint32_t thread_number() {
  uint32_t number;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(number));
  return number;
}

// One arrival for the whole warp, once all its lanes are done.
__device__ __forceinline__ void warp_arrive(Barrier& barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) barrier.arrive();
}

// The barriers of a pipeline, in shared memory. The filling role acquires a stage and completes the
// barrier that it gets; the draining warps wait for the stage and release it.
template <int Stages>
struct Pipeline {
  Barrier full[Stages], empty[Stages];

  // By one elected thread: lanes that each set up a barrier take turns, with a fence for each.
  __device__ __forceinline__ void init(int filling_arrivals, int draining_warps) {
#pragma unroll
    for (int i = 0; i < Stages; ++i) full[i].init(filling_arrivals), empty[i].init(draining_warps);
    cutlass::arch::fence_barrier_init();
  }

  __device__ __forceinline__ Barrier& acquire(const FixedState<Stages>& at) {
    empty[at.stage].wait(at.phase ^ 1);  // passes at once on the first lap
    return full[at.stage];
  }
  __device__ __forceinline__ void wait(const FixedState<Stages>& at) {
    full[at.stage].wait(at.phase);
  }
  // Where TMA refills what the warp loaded, this warp or the loader calls fence_proxy_async().
  __device__ __forceinline__ void release(const FixedState<Stages>& at) {
    warp_arrive(empty[at.stage]);
  }
};

__device__ __forceinline__ uint64_t* raw(Barrier& barrier) {
  return reinterpret_cast<uint64_t*>(&barrier);
}

// Where a byte of a row lies in a tile of 128-byte rows that starts at a multiple of 1,024.
__device__ __forceinline__ uint32_t swizzled(uint32_t row, uint32_t byte) {
  return row * 128 + (byte ^ ((row & 7) * 16));
}

__device__ __forceinline__ void load_box(
    const CUtensorMap& map, Barrier& full, void* destination, int byte, int row, int matrix,
    cute::TMA::CacheHintSm90 hint = cute::TMA::CacheHintSm90::EVICT_NORMAL) {
  cute::SM90_TMA_LOAD_3D::copy(&map, raw(full), static_cast<uint64_t>(hint), destination, byte, row,
                               matrix);
}

// Both addresses and the size are multiples of 16.
__device__ __forceinline__ void load_bytes(const void* source, Barrier& full, void* destination,
                                           int bytes) {
  cute::SM90_BULK_COPY_G2S::copy(source, raw(full), destination, bytes);
}

}  // namespace gmg::sm90
