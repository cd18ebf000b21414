// Barriers for the one team of a block, `Threads` strong, that needs its own.
#pragma once

namespace gmg {

template <int Threads>
__device__ __forceinline__ void sync_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(Threads) : "memory");
}

template <int Threads>
__device__ __forceinline__ bool any_of_threads(bool vote) {
  int any;
  asm volatile("{.reg .pred p; setp.ne.s32 p, %1, 0; bar.red.or.pred p, 1, %2, p; selp.s32 %0, 1, 0, p;}"
               : "=r"(any) : "r"(int{vote}), "n"(Threads) : "memory");
  return any;
}

}  // namespace gmg
