// A block multiplies a square tile over its share of k, with a warpgroup for each 64 rows of x and
// a warp that loads by TMA. Each block of the cluster then adds up its share of the tile from the
// others' shared memory, in a fixed order. Where TMA cannot load an operand, several warpgroups
// load both value by value, which gives the same bits.

#include <cooperative_groups.h>

#include "kernels/shared/device/vector.cuh"
#include "kernels/sm90/element_loads.cuh"
#include "kernels/sm90/gemm/block.cuh"
#include "kernels/sm90/split_gemm/split_gemm.h"

namespace gmg::sm90 {
namespace {

// A box has no more rows than the operand. The tile's others hold anything, and are not stored.
struct Boxes {
  CUtensorMap map;
  int rows, box_bytes;
  bool k_major;

  Boxes(const Operand& of, int side, const Plan& plan) : rows(of.rows), k_major(of.k_major) {
    const int lines = k_major ? std::min(side, rows) : kSplitStageK;
    map = box_map(plan, gemm::matrices_of(of), lines);
    box_bytes = 128 * (k_major ? lines : side);
  }

  template <int Side>
  __device__ __forceinline__ void load(Barrier& full, uint8_t* to, int row, int k) const {
    if (k_major) return load_box(map, full, to, 2 * k, row, 0);
#pragma unroll
    for (int box = 0; box < Side / 64; ++box)
      load_box(map, full, to + box * kBoxBytes, 2 * (row + 64 * box), k, 0);
  }
};

// `Source` is Boxes, or an Operand to be loaded value by value.
template <class T, int Side, class Source>
struct SplitBlock {
  static constexpr bool kByTma = std::same_as<Source, Boxes>;
  static constexpr int kLoaders = 3;  // warpgroups, which take the stages in turn
  static constexpr int kWarps = Side / 16, kThreads = 32 * kWarps + (kByTma ? 32 : 128 * kLoaders);
  static_assert(kSplitStages % kLoaders == 0, "a loader must see each phase of its barriers");

  struct Params {
    Source x, w;
    Array out;
    int64_t out_stride;
    int k;
  };

  struct alignas(1024) Memory {
    union {
      uint8_t stages[kSplitStages][2][Side * 128];
      float sums[Side][2][Side / 2 + 4];  // each vector's first four, and then its last four
    };
    Pipeline<kSplitStages> pipeline;
  };

  const Params& p;
  Memory& memory;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const uint32_t across = ceil_div(p.w.rows, Side), stages = ceil_div(p.k, kSplitStageK);
  const int first_row = blockIdx.x / across * Side, first_n = blockIdx.x % across * Side,
            begin = stages * blockIdx.y / gridDim.y, end = stages * (blockIdx.y + 1) / gridDim.y;

  __device__ __forceinline__ void load_boxes(const FixedState<kSplitStages>& at, int k) const {
    Barrier& full = memory.pipeline.acquire(at);
    if (!cute::elect_one_sync()) return;
    full.arrive_and_expect_tx(p.x.box_bytes + p.w.box_bytes);
    p.x.template load<Side>(full, memory.stages[at.stage][0], first_row, k);
    p.w.template load<Side>(full, memory.stages[at.stage][1], first_n, k);
  }

  __device__ __forceinline__ void load_elements(const FixedState<kSplitStages>& at, int k) const {
    Barrier& full = memory.pipeline.acquire(at);
    const auto fill = [&](const Operand& of, int first, uint8_t* to) {
      fill_by_elements<uint16_t>(of, 0, {first, of.rows}, min(Side, of.rows - first), k, {0, p.k},
                                 cute::cast_smem_ptr_to_uint(to));
    };
    fill(p.x, first_row, memory.stages[at.stage][0]);
    fill(p.w, first_n, memory.stages[at.stage][1]);
    fence_proxy_async();
    warp_arrive(full);
  }

  __device__ __forceinline__ void load_stages() const {
    FixedState<kSplitStages> at;
#pragma unroll 1
    for (int i = begin; i < end; ++i, at.advance()) {
      if constexpr (kByTma) {
        load_boxes(at, i * kSplitStageK);
      } else if (at.stage % kLoaders == (warp - kWarps) / 4) {
        load_elements(at, i * kSplitStageK);
      }
    }
  }

  template <bool XMajorK, bool WMajorK>
  __device__ __forceinline__ void multiply() const {
    float sum[1][Side / 2] = {};
    pin_all(sum);
    FixedState<kSplitStages> at, previous;
#pragma unroll 1
    for (int i = begin; i < end; ++i, previous = at, at.advance()) {
      const uint32_t stage = cute::cast_smem_ptr_to_uint(memory.stages[at.stage]) / 16 & 0x3FFF;
      memory.pipeline.wait(at);
      start_product<T, Side, XMajorK, WMajorK>(sum, stage + warp / 4 * (kBoxBytes / 16),
                                               stage + Side * 128 / 16, true);
      cute::warpgroup_wait<1>();
      if (i > begin) memory.pipeline.release(previous);
    }
    cute::warpgroup_wait<0>();
    pin(sum[0]);
    sync_threads<32 * kWarps>();
#pragma unroll
    for (int i = 0; i < Side / 2; i += 2) {
      store(&memory.sums[16 * warp + lane_id() / 4 + i % 4 * 4][lane_id() / 2 % 2]
                        [i / 4 * 4 + lane_id() % 2 * 2],
            float2{sum[0][i], sum[0][i + 1]});
    }
  }

  // All of a thread's loads go out before its first store, since each takes long.
  template <int Splits>
  __device__ __forceinline__ void add_up() const {
    constexpr int kOfRow = Side / kVector, kEach = ceil_div(Side * kOfRow, Splits * kThreads);
    const int rows = min(Side, p.x.rows - first_row);
    const auto place = [&](int i) {
      const uint32_t number =
          ((i * kThreads + threadIdx.x) / 32 * Splits + blockIdx.y) * 32 + lane_id();
      return int2(number / kOfRow, number % kOfRow * kVector);
    };
    float totals[kEach][kVector] = {};
#pragma unroll
    for (int i = 0; i < kEach * Splits * 2; ++i) {
      const int own = i / 2 / Splits, half = i % 2;
      const auto [row, column] = place(own);
      const float* from = cooperative_groups::this_cluster().map_shared_rank(
          &memory.sums[min(row, Side - 1)][half][column / 2], i / 2 % Splits);
      const Words<4> part = row < rows ? load<Words<4>>(from) : Words<4>{};
#pragma unroll
      for (int j = 0; j < 4; ++j) totals[own][4 * half + j] += __uint_as_float(part[j]);
    }
    with_element_type<T>(p.out, [&]<class Out>(Out* out) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const auto [row, column] = place(i);
        if (row >= rows) break;
        Vector<Out>::rounded(totals[i]).write(
            out + (first_row + row) * p.out_stride + first_n + column, p.w.rows - first_n - column);
      }
    });
  }

  __device__ __forceinline__ void run() const {
    if (warp == kWarps && cute::elect_one_sync()) {
      if constexpr (kByTma)
        cute::prefetch_tma_descriptor(&p.x.map), cute::prefetch_tma_descriptor(&p.w.map);
      memory.pipeline.init(kByTma ? 1 : 4, kWarps);
    }
    launch_dependents();
    __syncthreads();
    if (warp >= kWarps) {
      load_stages();
    } else if constexpr (!kByTma) {
      multiply<true, true>();
    } else if (p.x.k_major) {
      p.w.k_major ? multiply<true, true>() : multiply<true, false>();
    } else {
      p.w.k_major ? multiply<false, true>() : multiply<false, false>();
    }
    __syncwarp();
    cute::cluster_sync();
    with_width<1, kMaxSplits, 1>(gridDim.y, [&]<int Splits>() { add_up<Splits>(); });
    // A block must outlast the others' loads.
    __syncwarp();
    if (gridDim.y > 1) cute::cluster_arrive_relaxed(), cute::cluster_wait();
  }
};

template <class B>
__global__ void __launch_bounds__(B::kThreads)
    split_gemm(const __grid_constant__ typename B::Params params) {
  extern __shared__ __align__(1024) uint8_t shared[];
  B{params, *reinterpret_cast<typename B::Memory*>(shared)}.run();
}

template <class T, int Side>
void add(const Kernel& kernel, const SplitGemm& p, Plan& plan) {
  const int64_t tiles = ceil_div(int64_t{p.x.rows}, Side) * ceil_div(p.w.rows, Side);
  const auto add_for = [&]<class Source>(const Source& x, const Source& w) {
    using B = SplitBlock<T, Side, Source>;
    plan.add(kernel.name.c_str(), split_gemm<B>,
             {.blocks = {tiles, p.splits},
              .threads = B::kThreads,
              .shared_bytes = sizeof(typename B::Memory),
              .cluster = p.splits},
             {x, w, p.out, p.out_stride, p.w.k});
  };
  if (!p.x.suits_tma() || !p.w.suits_tma()) return add_for(p.x, p.w);
  add_for(Boxes(p.x, Side, plan), Boxes(p.w, Side, plan));
}

GemmKernel kernel_of(DType dtype, int side) {
  const QuantSpec spec = spec_of(dtype);
  return {{kernel_name("gemm_split", spec.name, dtype, concat(side, "x", side)), Arch::kSm90, side,
           side},
          dtype,
          spec,
          Producer::kSplit,
          Consumers::kCooperative,
          false,
          false,
          side,
          0,
          0,
          0,
          estimate_split,
          [](const GemmKernel& kernel, const GemmProblem& p, const GemmSchedule& s, Plan& plan) {
            add_split_gemm(kernel, {p.x, p.w, p.dtype, p.out, p.out_row_stride, s.cluster}, plan);
          }};
}

const Register<GemmKernel> registered{
    kernel_of(DType::kBFloat16, 64), kernel_of(DType::kBFloat16, 128),
    kernel_of(DType::kFloat16, 64), kernel_of(DType::kFloat16, 128)};

}  // namespace

void add_split_gemm(const Kernel& kernel, const SplitGemm& p, Plan& plan) {
  with_16_bit_type(p.dtype, [&]<class T>() {
    (kernel.tokens == 64 ? add<T, 64> : add<T, 128>)(kernel, p, plan);
  });
}

}  // namespace gmg::sm90
