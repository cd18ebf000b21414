// Barriers for a group of `Threads` threads within a block, atomics in shared memory, and counters
// through which blocks hand each other results.
#pragma once

namespace gmg {

template <int Threads>
__device__ __forceinline__ void sync_threads(int barrier = 1) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(Threads) : "memory");
}

template <int Threads>
__device__ __forceinline__ bool any_of_threads(bool vote) {
  int any;
  asm volatile(
      "{.reg .pred p; setp.ne.s32 p, %1, 0; bar.red.or.pred p, 1, %2, p; selp.s32 %0, 1, 0, p;}"
      : "=r"(any)
      : "r"(int{vote}), "n"(Threads)
      : "memory");
  return any;
}

// atomicAdd, without the scan over the warp that the compiler would put in front of it.
__device__ __forceinline__ int shared_add(int* counter, int value) {
  int before;
  // The address hides behind an instruction, so that it is not seen to be the same in every lane.
  const uint32_t address =
      __shfl_sync(__activemask(), uint32_t(__cvta_generic_to_shared(counter)), threadIdx.x % 32);
  asm volatile("atom.shared.add.s32 %0, [%1], %2;"
               : "=r"(before)
               : "r"(address), "r"(value)
               : "memory");
  return before;
}

// Whoever awaits the counter also sees what was stored before this.
__device__ __forceinline__ void add_and_release(int* counter, int value) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

__device__ __forceinline__ int load_and_acquire(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

}  // namespace gmg
