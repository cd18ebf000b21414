// Two ways to write a warpgroup's sums, 64 weight rows by `Tokens` columns, to a row-major BF16
// result whose rows are tokens. Each is a struct that lives in shared memory.
#pragma once

#include <cuda_bf16.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "kernels/shared/device/bits.cuh"
#include "kernels/shared/device/sync.cuh"
#include "kernels/sm90/cluster.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace gmg::sm90 {

struct ResultTile {
  uint16_t* out;  // the first token's first column
  int stride;
  int columns;  // that exist from there on; a multiple of 8
};

// Transposes through shared memory, so that every store fills whole cache lines.
template <int Tokens>
struct StagedStore {
  alignas(128) uint8_t staging[Tokens * 128];

  __device__ void prepare() {}

  // `barrier` names a barrier that is the warpgroup's own.
  __device__ __forceinline__ void write(const float (&sum)[Tokens / 2], const ResultTile& to,
                                        int barrier) {
    const int thread = threadIdx.x % 128, lane = threadIdx.x % 32;
    const auto pair = [&](int i) {
      return bit_cast<uint32_t>(__floats2bfloat162_rn(sum[2 * i], sum[2 * i + 1]));
    };
    sync_threads<128>(barrier);  // the last result has left
#pragma unroll
    for (int j = 0; j < Tokens / 16; ++j) {
      const int at =
          swizzled(16 * j + lane / 16 * 8 + lane % 8, thread / 32 * 32 + lane / 8 % 2 * 16);
      cute::SM90_U16x8_STSM_T::copy(pair(4 * j), pair(4 * j + 1), pair(4 * j + 2), pair(4 * j + 3),
                                    *reinterpret_cast<cute::uint128_t*>(staging + at));
    }
    sync_threads<128>(barrier);
    const int column = thread % 8 * 8;
    if (column >= to.columns) return;
#pragma unroll
    for (int j = 0; j < Tokens / 16; ++j) {
      const int token = 16 * j + thread / 8;
      store(to.out + int64_t{token} * to.stride + column,
            load<uint4>(staging + swizzled(token, 2 * column)));
    }
  }
};

// Adds up the sums of a cluster of 2, 4 or 8 blocks, once, in the order of their ranks. Block r
// receives and stores the groups of eight tokens whose number is r modulo the cluster's size.
template <int Tokens>
struct ClusterSumStore {
  static constexpr int kGroups = Tokens / 8;
  float4 inbox[8][128];
  Barrier received;

  // By every thread of the block, before the roles part.
  __device__ void prepare() {
    if (threadIdx.x < 32 && cute::elect_one_sync()) {
      received.init(1);
      cutlass::arch::fence_barrier_init();
    }
    __syncwarp();
    cute::cluster_arrive_relaxed();
  }

  __device__ __forceinline__ void write(const float (&sum)[Tokens / 2], const ResultTile& to, int) {
    const unsigned blocks = gridDim.y, rank = blockIdx.y, below = blocks - 1;
    const int g = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
    cute::cluster_wait();
#pragma unroll
    for (unsigned j = 0; j < kGroups; ++j) {
      send({sum[4 * j], sum[4 * j + 1], sum[4 * j + 2], sum[4 * j + 3]},
           &inbox[(j & ~below) + rank][threadIdx.x], received, j & below);
    }
    if (rank >= kGroups) return;
    if (threadIdx.x == 0) received.arrive_and_expect_tx(max(kGroups, blocks) * sizeof inbox[0]);
    received.wait(0);
#pragma unroll 1
    for (unsigned first = 0; first < kGroups; first += blocks) {
      float4 total{};
#pragma unroll 2
      for (unsigned from = 0; from < blocks; ++from) {
        const float4 part = inbox[first + from][threadIdx.x];
        total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
      }
      const float values[] = {total.x, total.y, total.z, total.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int64_t token = 8 * (first + rank) + 2 * c + i % 2;
        const int column = threadIdx.x / 32 * 16 + i / 2 * 8 + g;
        if (column < to.columns)
          store(to.out + token * to.stride + column, __float2bfloat16_rn(values[i]));
      }
    }
  }
};

}  // namespace gmg::sm90
