// The router's GEMM for a few tokens.
//
// A cluster computes 16 tokens by 16 experts, and its blocks and their warps split K, 128 at a
// time. So the activations are read once for many experts, and every SM has its whole share of the
// weights in flight at once. The sums meet in a fixed order: in each block, then in the first.

#include <algorithm>

#include "core/registry.h"
#include "core/routing.h"
#include "device/array.cuh"
#include "device/blank.cuh"
#include "device/elements.cuh"
#include "device/launch.cuh"
#include "device/mma.cuh"
#include "sm90/cluster.cuh"

namespace gmg::sm90 {
namespace {

constexpr int kTokens = 16, kTiles = 2, kStepK = 128, kMostWarps = 14, kMostBlocks = 8;

template <int Most, int Threads>
__device__ __forceinline__ float4 sum_of(const float4 (&parts)[Most][Threads], int count) {
  float4 total{};
#pragma unroll
  for (int i = 0; i < Most; ++i) {
    const float4 part = i < count ? parts[i][threadIdx.x] : float4{};
    total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
  }
  return total;
}

// A lane's 32 values of one row in one step.
struct Fragment {
  Words<4> chunk[4] = {};

  __device__ __forceinline__ void fetch(const void* matrix, int row, int rows, int k, int k_total) {
    const uint16_t* from = static_cast<const uint16_t*>(matrix) + int64_t{row} * k_total + k;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (row < rows && k + 32 * i < k_total) chunk[i] = load<Words<4>>(from + 32 * i);
    }
  }
};

// Tokens are mma's A, and each tile of eight experts a B. Even the test for blanking would show in
// the plain router's time.
template <class T, bool Blanks>
__global__ void __launch_bounds__(32 * kMostWarps) router_cluster(const RouterProblem p) {
  __shared__ float4 of_warp[kMostWarps][32 * kTiles], of_block[kMostBlocks][32 * kTiles];
  __shared__ uint64_t barrier;
  Barrier& received = reinterpret_cast<Barrier&>(barrier);
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, g = threadIdx.x % 32 / 4,
            c = threadIdx.x % 4;
  const int first_expert = blockIdx.x * 8 * kTiles, first_token = blockIdx.z * kTokens;

  float sum[kTiles][4] = {};
  int k = (blockIdx.y * warps + warp) * kStepK + 8 * c;
  bool announced = false;
#pragma unroll 1
  do {
    Fragment a[2], b[kTiles];
#pragma unroll
    for (int n = 0; n < kTiles; ++n)
      b[n].fetch(p.weight, first_expert + 8 * n + g, p.experts, k, p.k);
#pragma unroll
    for (int r = 0; r < 2; ++r) a[r].fetch(p.x, first_token + 8 * r + g, p.tokens, k, p.k);
    if (!announced) {  // in the shadow of the first loads
      if (warp == 0 && cute::elect_one_sync()) {
        received.init(1);
        cutlass::arch::fence_barrier_init();
        received.arrive_and_expect_tx(gridDim.y * sizeof of_block[0]);
      }
      __syncwarp();
      cute::cluster_arrive_relaxed();
      allow_next_kernel();
      if (Blanks && blockIdx.y + blockIdx.z == 0)
        make_blank(p.blank, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
      if (Blanks) __syncwarp();
      cute::cluster_wait();
      announced = true;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Words<4>&top = a[0].chunk[i / 2], &bottom = a[1].chunk[i / 2];
      const int j = i % 2 * 2;
#pragma unroll
      for (int n = 0; n < kTiles; ++n) {
        mma<T>(sum[n], top[j], bottom[j], top[j + 1], bottom[j + 1], b[n].chunk[i / 2][j],
               b[n].chunk[i / 2][j + 1]);
      }
    }
    k += gridDim.y * warps * kStepK;
  } while (k - 8 * c < p.k);

#pragma unroll
  for (int n = 0; n < kTiles; ++n)
    of_warp[warp][32 * n + threadIdx.x % 32] = bit_cast<float4>(sum[n]);
  __syncthreads();
  if (warp >= kTiles) return;
  float4 total = sum_of(of_warp, warps);
  if (gridDim.y > 1) {
    send(total, &of_block[blockIdx.y][threadIdx.x], received, 0);
    if (blockIdx.y > 0) return;
    received.wait(0);
    total = sum_of(of_block, gridDim.y);
  }
  const float values[] = {total.x, total.y, total.z, total.w};
  with_element_type<T>(p.out, [&](auto* out) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = first_token + i / 2 * 8 + g,
                expert = first_expert + 8 * warp + 2 * c + i % 2;
      if (token < p.tokens && expert < p.experts) out[token * p.experts + expert] = values[i];
    }
  });
}

void launch_router_cluster(const RouterProblem& p, const Stream& stream) {
  const int expert_tiles = ceil_div(p.experts, 8 * kTiles),
            token_tiles = ceil_div(p.tokens, kTokens);
  const int steps = ceil_div(p.k, kStepK);
  // A cluster lies within one group of SMs. With more blocks than this, some would share an SM.
  const int room = 3 * stream.gpu.sms / 4 / (expert_tiles * token_tiles);
  const int blocks =
      std::clamp(std::min(std::max(room, ceil_div(steps, kMostWarps)), steps / 2), 1, kMostBlocks);
  const int warps = std::clamp(ceil_div(steps, blocks), kTiles, kMostWarps);
  const Grid grid{
      .blocks = dim3(expert_tiles, blocks, token_tiles), .threads = 32 * warps, .cluster = blocks};
  with_16_bit_type(p.dtype, [&]<class T>() {
    (p.blank.chunks > 0 ? launch<router_cluster<T, true>, RouterProblem>
                        : launch<router_cluster<T, false>, RouterProblem>)(stream, grid, p);
  });
}

const Register<RouterKernel> registered{
    {"router_cluster", kTokens, 8 * kTiles, 128, 1., launch_router_cluster}};

}  // namespace
}  // namespace gmg::sm90
