// The router's GEMM for a few tokens.
//
// A cluster computes 16 tokens by 16 experts, and its blocks and their warps split K, 128 at a
// time. So the activations are read once for many experts, and every SM has its whole share of the
// weights in flight at once. The sums meet in a fixed order: in each block, then in the first.

#include "kernels/routing.h"
#include "kernels/shared/device/array.cuh"
#include "kernels/shared/device/elements.cuh"
#include "kernels/shared/device/global_load.cuh"
#include "kernels/shared/device/mma.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/device/sentinel.cuh"
#include "kernels/sm90/cluster.cuh"

namespace gmg::sm90 {
namespace {

constexpr int kTokens = 16, kTiles = 2, kStepK = 128, kMaxWarps = 14, kMaxBlocks = 8;

constexpr int kSums = 8 * kTiles * kTokens;

// Each of a block's first threads has one of the sums. Parts that nobody writes count as zeros.
template <int Max>
struct alignas(16) Parts {
  float part[Max][kSums];

  __device__ __forceinline__ void clear_from(int count) {
#pragma unroll 1
    for (int i = count; i < Max; ++i) part[i][threadIdx.x] = 0.f;
  }

  template <int Begin = 0, int End = Max>
  __device__ __forceinline__ float sum() const {
    if constexpr (End - Begin == 1) {
      return part[Begin][threadIdx.x];
    } else {
      return sum<Begin, (Begin + End) / 2>() + sum<(Begin + End) / 2, End>();
    }
  }
};

// A lane's 32 values of one row in one step.
struct Fragment {
  Words<4> chunk[4];

  // Those in the first or the second half of the row's two lines.
  __device__ __forceinline__ void fetch(int half, const void* matrix, int row, int rows, int k,
                                        int k_total) {
    const uint16_t* from = static_cast<const uint16_t*>(matrix) + int64_t{row} * k_total + k;
#pragma unroll
    for (int i = half; i < 4; i += 2)
      chunk[i] = load_in_order(from + 32 * i, row < rows && k + 32 * i < k_total);
  }
};

// Tokens are mma's A, and each tile of eight experts a B. Even the test for a sentinel to fill
// would show in the plain router's time. The first `loaders` warps take steps of K, and any others
// only add up.
template <class T, bool FillsSentinel>
__global__ void __launch_bounds__(32 * kMaxWarps)
    router_cluster(const RouterProblem p, int loaders) {
  __shared__ Parts<kMaxWarps> of_warp;
  __shared__ Parts<kMaxBlocks> of_block;
  __shared__ uint64_t barrier;
  Barrier& received = reinterpret_cast<Barrier&>(barrier);
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, g = threadIdx.x % 32 / 4,
            c = threadIdx.x % 4;
  const int first_expert = blockIdx.x * 8 * kTiles, first_token = blockIdx.z * kTokens;

  launch_dependents();
  float sum[kTiles][4] = {};
  int k = (warp < loaders ? (blockIdx.y * loaders + warp) * kStepK : p.k) + 8 * c;
  bool announced = false;
  int out_index = -1;
#pragma unroll 1
  do {
    Fragment a[2], b[kTiles];
    // Measured to be the best order: a start on every line, with x first, and then the rest.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int r = 0; r < 2; ++r) a[r].fetch(half, p.x, first_token + 8 * r + g, p.tokens, k, p.k);
#pragma unroll
      for (int n = 0; n < kTiles; ++n)
        b[n].fetch(half, p.weight, first_expert + 8 * n + g, p.experts, k, p.k);
    }
    if (!announced) {  // in the shadow of the first loads
      if (warp == 0 && cute::elect_one_sync()) {
        received.init(1);
        cutlass::arch::fence_barrier_init();
        received.arrive_and_expect_tx(gridDim.y * sizeof of_block.part[0]);
      }
      __syncwarp();
      cute::cluster_arrive_relaxed();
      if (FillsSentinel && blockIdx.y + blockIdx.z == 0)
        fill_sentinel(p.sentinel, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
      if (threadIdx.x < kSums) {
        of_warp.clear_from(warps), of_block.clear_from(gridDim.y);
        const int lane = threadIdx.x / 4 % 32, i = threadIdx.x % 4;  // that had this thread's sum
        const int token = first_token + i / 2 * 8 + lane / 4,
                  expert = first_expert + threadIdx.x / 128 * 8 + lane % 4 * 2 + i % 2;
        if (token < p.tokens && expert < p.experts) out_index = token * p.experts + expert;
      }
      __syncwarp();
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
    k += gridDim.y * loaders * kStepK;
  } while (k - 8 * c < p.k);

#pragma unroll
  for (int n = 0; n < kTiles; ++n)
    store(&of_warp.part[warp][128 * n + threadIdx.x % 32 * 4], bit_cast<float4>(sum[n]));
  __syncthreads();
  if (threadIdx.x >= kSums) return;
  float total = of_warp.sum();
  if (gridDim.y > 1) {
    send(total, &of_block.part[blockIdx.y][threadIdx.x], received, 0);
    if (blockIdx.y > 0) return;
    received.wait(0);
    total = of_block.sum();
  }
  if (out_index >= 0) with_element_type<T>(p.out, [&](auto* out) { out[out_index] = total; });
}

void add_router_cluster(const RouterKernel& kernel, const RouterProblem& p, Plan& plan) {
  const int expert_tiles = ceil_div(p.experts, 8 * kTiles),
            token_tiles = ceil_div(p.tokens, kTokens);
  const int steps = ceil_div(p.k, kStepK);
  // A cluster lies within one group of SMs. With more blocks than this, some would share an SM.
  const int room = 3 * plan.gpu.sms / 4 / (expert_tiles * token_tiles);
  const int blocks =
      std::clamp(std::min(std::max(room, ceil_div(steps, kMaxWarps)), steps / 2), 1, kMaxBlocks);
  const int loaders = std::min(ceil_div(steps, blocks), kMaxWarps);
  const Grid grid{.blocks = Blocks(expert_tiles, blocks, token_tiles),
                  .threads = std::max(32 * loaders, kSums),
                  .cluster = blocks};
  with_16_bit_type(p.dtype, [&]<class T>() {
    plan.add(kernel.name.c_str(),
             p.sentinel.chunks > 0 ? router_cluster<T, true> : router_cluster<T, false>, grid, p,
             loaders);
  });
}

const Register<RouterKernel> registered{
    {{"router_cluster", Arch::kSm90, kTokens, 8 * kTiles}, 128, 1., add_router_cluster}};

}  // namespace
}  // namespace gmg::sm90
