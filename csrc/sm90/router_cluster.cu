// The router's GEMM for a few tokens.
//
// A cluster computes 16 experts by 16 tokens, and its blocks and their warps split K, 128 at a
// time. So the activations are read once for 16 experts, and every SM has its whole share of the
// weights in flight at once. The sums meet in a fixed order: within a block, then in the cluster's
// first.

#include <algorithm>

#include "core/registry.h"
#include "core/routing.h"
#include "device/array.cuh"
#include "device/elements.cuh"
#include "device/launch.cuh"
#include "device/mma.cuh"
#include "sm90/cluster.cuh"

namespace gmg::sm90 {
namespace {

constexpr int kTile = 16, kStepK = 128, kMostWarps = 8, kMostBlocks = 8;

template <int Most>
__device__ __forceinline__ float4 sum_of(const float4 (&parts)[Most][64], int count) {
  float4 total{};
#pragma unroll
  for (int i = 0; i < Most; ++i) {
    const float4 part = i < count ? parts[i][threadIdx.x] : float4{};
    total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
  }
  return total;
}

template <class T>
__global__ void __launch_bounds__(32 * kMostWarps, 2) router_cluster(const RouterProblem p) {
  __shared__ float4 of_warp[kMostWarps][64], of_block[kMostBlocks][64];
  __shared__ uint64_t barrier;
  Barrier& received = reinterpret_cast<Barrier&>(barrier);
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, g = threadIdx.x % 32 / 4,
            c = threadIdx.x % 4;
  const int first_expert = blockIdx.x * kTile, first_token = blockIdx.z * kTile;

  float sum[2][4] = {};
  int k = (blockIdx.y * warps + warp) * kStepK + 8 * c;
  bool announced = false;
#pragma unroll 1
  do {
    Words<4> a[4][2] = {}, b[4][2] = {};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int expert = first_expert + 8 * r + g;
      const T* row = static_cast<const T*>(p.weight) + int64_t{expert} * p.k + k;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (expert < p.experts && k + 32 * i < p.k) a[i][r] = load<Words<4>>(row + 32 * i);
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int token = first_token + 8 * r + g;
      const T* row = static_cast<const T*>(p.x) + int64_t{token} * p.k + k;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (token < p.tokens && k + 32 * i < p.k) b[i][r] = load<Words<4>>(row + 32 * i);
      }
    }
    if (!announced) {  // in the shadow of the first loads
      if (warp == 0 && cute::elect_one_sync()) {
        received.init(1);
        cutlass::arch::fence_barrier_init();
        received.arrive_and_expect_tx(gridDim.y * sizeof of_block[0]);
      }
      __syncwarp();
      cute::cluster_arrive_relaxed();
      allow_next_kernel();
      announced = true;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto& [top, bottom] = a[i / 2];
      const int j = i % 2 * 2;
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        mma<T>(sum[n], top[j], bottom[j], top[j + 1], bottom[j + 1], b[i / 2][n][j],
               b[i / 2][n][j + 1]);
      }
    }
    k += gridDim.y * warps * kStepK;
  } while (k - 8 * c < p.k);

#pragma unroll
  for (int n = 0; n < 2; ++n) of_warp[warp][32 * n + threadIdx.x % 32] = bit_cast<float4>(sum[n]);
  cute::cluster_wait();
  __syncthreads();
  if (threadIdx.x >= 64) return;
  float4 total = sum_of(of_warp, warps);
  if (gridDim.y > 1) {
    send(total, &of_block[blockIdx.y][threadIdx.x], received, 0);
    if (blockIdx.y > 0) return;
    received.wait(0);
    total = sum_of(of_block, gridDim.y);
  }
  const float values[] = {total.x, total.y, total.z, total.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int token = first_token + 8 * warp + 2 * c + i % 2, expert = first_expert + i / 2 * 8 + g;
    if (token < p.tokens && expert < p.experts)
      write_float(p.out, int64_t{token} * p.experts + expert, values[i]);
  }
}

void launch_router_cluster(const RouterProblem& p, const Stream& stream) {
  const int expert_tiles = ceil_div(p.experts, kTile), token_tiles = ceil_div(p.tokens, kTile);
  const int steps = ceil_div(p.k, kStepK);
  int blocks = 1;
  while (blocks < kMostBlocks && 4 * blocks <= steps &&
         expert_tiles * token_tiles * blocks <= stream.gpu.sms)
    blocks *= 2;
  const int warps = std::clamp(ceil_div(steps, blocks), 2, kMostWarps);
  with_16_bit_type(p.dtype, [&]<class T>() {
    launch<router_cluster<T>>(stream,
                              {.blocks = dim3(expert_tiles, blocks, token_tiles),
                               .threads = 32 * warps,
                               .cluster = blocks},
                              p);
  });
}

const Register<RouterKernel> registered{{"router_cluster", kTile, kTile, launch_router_cluster}};

}  // namespace
}  // namespace gmg::sm90
