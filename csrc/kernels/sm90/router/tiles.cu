// The router's GEMM for many tokens.
//
// A block multiplies a square tile of tokens by experts, with a warpgroup for each 64 tokens and a
// warp that loads by TMA. Where that leaves SMs idle, the blocks of a cluster split K. Each then
// adds up its share of the tile from the others' shared memory, in a fixed order.

#include <cooperative_groups.h>

#include "kernels/routing.h"
#include "kernels/shared/device/array.cuh"
#include "kernels/shared/device/elements.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/device/runtime.h"
#include "kernels/shared/device/sync.cuh"
#include "kernels/sm90/pipeline.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace gmg::sm90 {
namespace {

constexpr int kStageK = 64, kMaxSplits = 8;

template <int Side>
struct alignas(1024) Memory {
  static constexpr int kStages = 6, kPitch = Side + 8;
  union {
    uint8_t stages[kStages][2][Side * 128];
    float sums[Side][kPitch];
  };
  Pipeline<kStages> pipeline;
};

struct Params {
  CUtensorMap x, weight;
  RouterProblem problem;
};

template <class T, int Side>
__global__ void __launch_bounds__(2 * Side + 32)
    router_tiles(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) uint8_t shared[];
  auto& memory = *reinterpret_cast<Memory<Side>*>(shared);
  const RouterProblem& p = params.problem;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int across = ceil_div(p.experts, Side), first_token = blockIdx.x / across * Side,
            first_expert = blockIdx.x % across * Side;
  const int stages = ceil_div(p.k, kStageK), begin = stages * blockIdx.y / gridDim.y,
            end = stages * (blockIdx.y + 1) / gridDim.y;
  const bool loads = warp == Side / 16;
  if (loads && cute::elect_one_sync()) memory.pipeline.init(1, Side / 16);
  launch_dependents();
  __syncthreads();

  FixedState<Memory<Side>::kStages> at;
  if (loads) {
    for (int i = begin; i < end; ++i, at.advance()) {
      Barrier& full = memory.pipeline.acquire(at);
      if (!cute::elect_one_sync()) continue;
      full.arrive_and_expect_tx(sizeof memory.stages[0]);
      load_box(params.x, full, memory.stages[at.stage][0], 128 * i, first_token, 0);
      load_box(params.weight, full, memory.stages[at.stage][1], 128 * i, first_expert, 0);
    }
  } else {
    float sum[1][Side / 2] = {};
    auto previous = at;
#pragma unroll 1
    for (int i = begin; i < end; ++i, previous = at, at.advance()) {
      const uint32_t stage = cute::cast_smem_ptr_to_uint(memory.stages[at.stage]) / 16 & 0x3FFF;
      memory.pipeline.wait(at);
      start_product<T, Side, true, true>(sum, stage + warp / 4 * (kBoxBytes / 16),
                                         stage + Side * 128 / 16, true);
      cute::warpgroup_wait<1>();
      if (i > begin) memory.pipeline.release(previous);
    }
    cute::warpgroup_wait<0>();
    pin(sum[0]);
    sync_threads<2 * Side>();
#pragma unroll
    for (int i = 0; i < Side / 2; i += 2) {
      store(&memory.sums[16 * warp + lane / 4 + i % 4 * 4][i / 4 * 8 + lane % 4 * 2],
            float2{sum[0][i], sum[0][i + 1]});
    }
  }

  const auto cluster = cooperative_groups::this_cluster();
  __syncwarp();
  cluster.sync();
  for (int i = blockIdx.y * blockDim.x + threadIdx.x; i < Side * Side / 4;
       i += gridDim.y * blockDim.x) {
    const int row = i / (Side / 4), column = i % (Side / 4) * 4,
              count = p.experts - first_expert - column;
    if (row >= p.tokens - first_token || count <= 0) continue;
    float total[4] = {};
#pragma unroll
    for (int split = 0; split < kMaxSplits; ++split) {
      const auto part =
          split < gridDim.y
              ? load<float4>(cluster.map_shared_rank(&memory.sums[row][column], split))
              : float4{};
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
    }
    with_element_type<T>(p.out, [&]<class Out>(Out* out) {
      out += int64_t{first_token + row} * p.experts + first_expert + column;
      if (sizeof(Out) == 4 && count >= 4 && reinterpret_cast<uintptr_t>(out) % 16 == 0)
        return store(out, bit_cast<float4>(total));
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (j < count) out[j] = total[j];
      }
    });
  }
  __syncwarp();
  if (gridDim.y > 1) cute::cluster_arrive_relaxed(), cute::cluster_wait();
}

template <int Side>
void add_router_tiles(const RouterKernel& kernel, const RouterProblem& p, Plan& plan) {
  if (p.sentinel.chunks > 0) add_sentinel(p.sentinel, plan);
  const int64_t across = ceil_div(p.experts, Side), row = 2 * int64_t{p.k};
  // A cluster lies within one group of SMs, so those of more than two blocks leave some unused.
  const int64_t tiles = across * ceil_div(int64_t{p.batch}, Side), sms = plan.gpu.sms;
  const int room = std::max(std::min<int64_t>(sms / tiles, 2), sms * 3 / 4 / tiles);
  const int wanted = p.batch_invariant ? p.k / (16 * kStageK) : std::min(room, p.k / (4 * kStageK));
  const int splits = std::clamp(wanted, 1, kMaxSplits);
  const Params params{box_map(plan, {p.x, row, p.tokens, 1, row, 0, 256}, Side),
                      box_map(plan, {p.weight, row, p.experts, 1, row, 0, 256}, Side), p};
  const Grid grid{.blocks = Blocks(across * ceil_div(int64_t{p.tokens}, Side), splits),
                  .threads = 2 * Side + 32,
                  .shared_bytes = sizeof(Memory<Side>),
                  .cluster = splits};
  with_16_bit_type(p.dtype, [&]<class T>() {
    plan.add(kernel.name.c_str(), router_tiles<T, Side>, grid, params);
  });
}

const Register<RouterKernel> registered{
    {{"router_tiles_64", Arch::kSm90, 64, 64}, INT32_MAX, 3., add_router_tiles<64>, false, true},
    {{"router_tiles_128", Arch::kSm90, 128, 128},
     INT32_MAX,
     10.,
     add_router_tiles<128>,
     false,
     true}};

}  // namespace
}  // namespace gmg::sm90
