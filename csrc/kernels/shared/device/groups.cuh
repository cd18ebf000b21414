// From a grouped GEMM's sizes on the device to its groups, which a warp scans 32 at a time.
#pragma once

#include "kernels/gemm.h"
#include "kernels/shared/device/array.cuh"
#include "kernels/shared/device/bits.cuh"

namespace gmg {

struct alignas(16) GemmTile {
  int group;   // negative for rows that are only to be zeroed
  int n, row;  // where it starts in w and in x
  int out_row;
  int head, rows;  // its rows [head, rows) count, if any; past the last tile there are none
  int k_begin, k_end;
};

// One lane's group. Where they split the rows, the one after the last has the rows of no other.
struct GemmGroup {
  int index, row, head, rows, zero_rows, k_begin, k_end;
};

struct GroupScanner {
  const GemmProblem& p;

  __device__ int count() const { return p.groups + (p.split == Split::kRows); }
  __device__ int limit() const { return p.split == Split::kK ? p.k : p.rows; }

  __device__ __forceinline__ int64_t size_of(int group) const {
    return p.sizes.data && group < p.groups ? read_integer(p.sizes, group) : limit();
  }

  // Whether the 32 groups of these sizes, which follow `last_end`, have no rows to compute or zero.
  __device__ __forceinline__ bool are_idle(int first, int64_t given, int last_end) const {
    return p.leaves_rest && p.cumulative &&
           __all_sync(~0u, given <= last_end || first + threadIdx.x % 32 >= p.groups);
  }

  // Brings the sizes into L1, so that no later step of a scan waits for memory.
  __device__ __forceinline__ void prefetch() const {
    if (p.sizes.dtype == DType::kInt32 && p.sizes.data && 32 * (threadIdx.x % 32) < p.groups)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<const int*>(p.sizes.data) +
                                                    32 * (threadIdx.x % 32)));
  }

  // `last_end` is that of the group before lane 0's, and becomes that of lane 31's.
  __device__ __forceinline__ GemmGroup group_at(int index, int64_t given, int& last_end) const {
    const int size = min(max(given, int64_t{0}), int64_t{limit()});
    if (p.split <= Split::kPadded)
      return index < p.groups ? GemmGroup{index, 0, 0, size, p.rows - size, 0, p.k} : GemmGroup{};
    if (p.capacity > 0)
      return index < p.groups
                 ? GemmGroup{index, index * p.capacity, 0, min(size, p.capacity), 0, 0, p.k}
                 : GemmGroup{};
    const auto combine = [&](int a, int b) {
      return p.cumulative ? max(a, b) : min(a + b, limit());
    };
    const int end = combine(last_end, scan_lanes(size, combine)),
              before = __shfl_up_sync(~0u, end, 1);
    const int begin = threadIdx.x % 32 > 0 ? before : last_end;
    last_end = __shfl_sync(~0u, end, 31);
    if (p.split == Split::kK)
      return index < p.groups ? GemmGroup{index, 0, 0, p.rows, 0, begin, end} : GemmGroup{};
    if (index >= p.groups) return {index, begin, 0, 0, p.leaves_rest ? 0 : end - begin};
    // Where x's rows are contiguous, loads must start at a multiple of eight.
    const int head = p.x.k_major || end == begin ? 0 : begin % 8;
    return {index, begin - head, head, end - begin + head, 0, 0, p.k};
  }
};

}  // namespace gmg
