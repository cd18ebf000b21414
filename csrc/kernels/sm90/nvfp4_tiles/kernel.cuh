// The NVFP4 tile GEMM.
//
// A work tile is one tile of tokens by 64 weight rows for each consumer warpgroup, and a
// stage is 256 of K. Blocks are persistent; with few work tiles, a cluster of blocks splits K
// instead. There are three roles:
//   producers   single warps; fill pipelines with packed codes and scales by TMA
//   converter   one warpgroup; expands the tokens to FP16 in a further pipeline, as wgmma's B
//   consumers   expand the weights to FP16 in registers, as wgmma's A, and store the result
//
//
// Lane c = lane % 4 of a consumer takes the c-th 64 values of its rows, so that its codes are 32
// adjacent bytes and its scales one word. The converter writes the tokens in that same order of k.
// Past the end of K, TMA supplies zero codes and both roles use zero scales.
//
// A wgmma leaves other instructions a quarter of its cycles, so the time of a stage is nearly the
// sum of all roles' instructions on the busiest scheduler: even the loaders' loops count.
//
// Small problems are bound by latency. So each consumer has a pipeline of its own and starts on the
// first 10 KB that arrive, and a block dequantises its first tile before it knows the tile's
// expert.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/nvfp4_layout.h"
#include "kernels/nvfp4_tiles.h"
#include "kernels/shared/device/pdl.cuh"

#include "kernels/shared/formats/e2m1.cuh"
#include "kernels/sm90/nvfp4_tiles/store.cuh"
#include "kernels/sm90/pipeline.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace gmg::sm90 {

struct TileParams {
  TileProblem problem;
  Divisor row_blocks;
  int atoms_per_split;  // of K, which blockIdx.y splits
  CUtensorMap input, weight;
};

// `Batch` is the number of wgmma instructions that are dequantised for and issued together.
template <int Tokens, int Consumers, int Stages, int TokenStages, int Batch, bool SplitsK>
struct TileGemm {
  using Store = std::conditional_t<SplitsK, ClusterSumStore<Tokens>, StagedStore<Tokens>>;
  static constexpr int kRows = 64 * Consumers, kThreads = 128 * (Consumers + 2);
  static constexpr int kAtoms = 4;                 // of scales along K, in a stage
  static constexpr int kSlabBytes = Tokens * 128;  // 64 of K, dequantised
  static constexpr int kWeightLoaders = Consumers == 1 ? 1 : 2;

  template <int Rows>
  struct Packed {
    uint8_t codes[Rows * 128];
    uint8_t scales[kAtoms][nvfp4::kAtomBytes];
  };

  struct Shared {
    uint8_t dequantized[TokenStages][4][kSlabBytes];
    Packed<Tokens> input[TokenStages];
    Packed<64> weight[Consumers][Stages];
    Store store[Consumers];
    Pipeline<TokenStages> input_pipeline, dequantized_pipeline;
    Pipeline<Stages> weight_pipeline[Consumers];
  };
  static_assert(!SplitsK || Consumers == 1);

  struct WorkTile {
    int first_token, first_row, expert;
    bool first;  // of this block
  };

  const TileParams& params;
  Shared& shared;
  const TileProblem& p = params.problem;
  const int atoms_along_k = static_cast<unsigned>(p.k) / nvfp4::kAtomK;
  const int first_atom = SplitsK ? blockIdx.y * params.atoms_per_split : 0;
  const int atoms =
      SplitsK ? min(params.atoms_per_split, atoms_along_k - first_atom) : atoms_along_k;

  __device__ bool skipped(const WorkTile& work) const { return !in_range(work.expert, p.experts); }

  // The experts of this block's 32 work tiles from `index` on, one in each lane.
  __device__ int fetch_experts(unsigned index) const {
    const unsigned tile = params.row_blocks.divide(index + threadIdx.x % 32 * gridDim.x);
    return p.tile_expert[min(tile, p.tiles - 1)];
  }

  // Visits this block's work tiles, with a whole warp. The roles that handle tokens take the first
  // work tile whatever its expert, and of the others only those that are not skipped.
  template <bool HandlesTokens, class Visit>
  __device__ __forceinline__ void for_each_work_tile(int experts, Visit visit) const {
    const unsigned row_blocks = params.row_blocks.value, work_tiles = p.tiles * row_blocks;
    unsigned index = blockIdx.x, count = 0;
    int expert = HandlesTokens ? 0 : __shfl_sync(~0u, experts, 0);
#pragma unroll 1
    while (true) {
      const unsigned tile = params.row_blocks.divide(index);
      const WorkTile work{static_cast<int>(tile * Tokens),
                          static_cast<int>((index - tile * row_blocks) * kRows), expert,
                          count == 0};
      if (!HandlesTokens || work.first || !skipped(work)) visit(work);
      index += gridDim.x;
      if (SplitsK || index >= work_tiles) return;
      if (++count % 32 == 0) experts = fetch_experts(index);
      expert = __shfl_sync(~0u, experts, count);
    }
  }

  // Each pipeline by a warp of its own. A load from global memory before this would hold it up.
  __device__ __forceinline__ void set_up_pipelines(unsigned warp) const {
    if (warp >= 1 && warp <= Consumers + 2 && cute::elect_one_sync()) {
      if (warp == 1) {
        shared.input_pipeline.init(1, 4);
      } else if (warp == 2) {
        shared.dequantized_pipeline.init(4, 4 * Consumers);
      } else {
        shared.weight_pipeline[warp - 3].init(1, 4);
      }
    }
    __syncthreads();
  }

  // Loads the stage at `atom` of this block's share of K. `scales` points at that stage's.
  template <int Rows>
  __device__ __forceinline__ void load_stage(Packed<Rows>& stage, Barrier& full,
                                             const CUtensorMap& codes, const uint8_t* scales,
                                             int atom, int row, int matrix) const {
    const int scale_bytes = min(kAtoms, atoms - atom) * nvfp4::kAtomBytes;
    if (cute::elect_one_sync()) {
      full.arrive_and_expect_tx(sizeof stage.codes + scale_bytes);
      load_box(codes, full, stage.codes, (first_atom + atom) * (nvfp4::kAtomK / 2), row, matrix);
      load_bytes(scales + atom * nvfp4::kAtomBytes, full, stage.scales, scale_bytes);
    }
  }

  __device__ int64_t scale_offset(int row) const {
    return nvfp4::atom_offset(row, first_atom, atoms_along_k);
  }

  __device__ __forceinline__ void load_tokens(int experts) const {
    FixedState<TokenStages> pipeline;
    for_each_work_tile<true>(experts, [&](const WorkTile& work) {
      const uint8_t* scales = p.input_scale + scale_offset(work.first_token);
#pragma unroll 1
      for (int atom = 0; atom < atoms; atom += kAtoms, pipeline.advance()) {
        load_stage(shared.input[pipeline.stage], shared.input_pipeline.acquire(pipeline),
                   params.input, scales, atom, work.first_token, 0);
      }
    });
  }

  // The first lap is paced at the rate of memory. Asked for all at once, the stages would also
  // arrive all at once, with the consumers idle until then. A loader with two pipelines fills one
  // after the other, so that with a short K some consumers store while others still load.
  __device__ __forceinline__ void load_weights(int experts, int loader) const {
    constexpr bool kTwoPipelines = Consumers > kWeightLoaders;
    constexpr uint32_t kPaceClocks = 700;  // for every SM to get 10 KB
    FixedState<Stages> pipeline;
    for_each_work_tile<false>(experts, [&](const WorkTile& work) {
      if (skipped(work)) return;
      const uint32_t start = clock();
      const int paced_atoms = work.first ? Stages * kAtoms : 0;
      const auto load_range = [&](int m, int begin, int end) {
        // A consumer past the end of N repeats the first one's rows, and stores nothing.
        const int row = work.first_row + (work.first_row + 64 * m < p.n ? 64 * m : 0);
        const uint8_t* scales =
            p.weight_scale + work.expert * p.weight_scale_stride + scale_offset(row);
#pragma unroll 1
        for (int atom = begin; atom < end; atom += kAtoms, pipeline.advance()) {
          if (atom < paced_atoms) {
            const int turn =
                kTwoPipelines ? m * Stages + pipeline.stage : pipeline.stage * Consumers + m;
            while (uint32_t(clock()) - start < turn * kPaceClocks) continue;
          }
          Barrier& full = shared.weight_pipeline[m].acquire(pipeline);
          // Orders the consumer's loads before TMA's writes. Here it costs the consumer
          // nothing. On the first lap there were no loads.
          if (atom >= paced_atoms) fence_proxy_async();
          load_stage(shared.weight[m][pipeline.stage], full, params.weight, scales, atom, row,
                     work.expert);
        }
      };
      if constexpr (kTwoPipelines) {
#pragma unroll 1
        for (int begin = 0; begin < atoms; begin += Stages * kAtoms) {
          const FixedState<Stages> lap = pipeline;
#pragma unroll 1
          for (int m = loader; m < Consumers; m += kWeightLoaders) {
            pipeline = lap;
            load_range(m, begin, min(atoms, begin + Stages * kAtoms));
          }
        }
      } else {
        load_range(loader, 0, atoms);
      }
    });
  }

  // A thread takes kWords adjacent words from each 64 values of one token. Pair j of those four
  // words, side by side, is 16 bytes of B: one register for each of the four lanes c.
  __device__ __forceinline__ void dequantize_tokens(int experts) const {
    constexpr int kWords = Tokens / 16, kParts = 8 / kWords;
    const int octet = threadIdx.x % 128 / 8;
    const int token = octet / kParts * 8 + threadIdx.x % 8, first_word = octet % kParts * kWords;
    FixedState<TokenStages> pipeline;
    for_each_work_tile<true>(experts, [&](const WorkTile& work) {
      const int in_atom = nvfp4::offset_in_atom(work.first_token + token) + first_word / 2;
#pragma unroll 1
      for (int left = atoms; left > 0; left -= kAtoms, pipeline.advance()) {
        const Packed<Tokens>& stage = shared.input[pipeline.stage];
        Words<kWords> codes[4];
        uint32_t scales[4];
        shared.input_pipeline.wait(pipeline);
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          using Scales = std::conditional_t<kWords == 4, uint16_t, uint8_t>;
          codes[c] = load<Words<kWords>>(stage.codes + swizzled(token, 32 * c + 4 * first_word));
          scales[c] = c == 0 || c < left ? load<Scales>(stage.scales[c] + in_atom) : 0;
        }
        Barrier& full = shared.dequantized_pipeline.acquire(pipeline);
#pragma unroll
        for (int i = 0; i < kWords; ++i) {
          e2m1::Pairs values[4];
#pragma unroll
          for (int c = 0; c < 4; ++c) {
            values[c] = e2m1::dequantize(codes[c][i], e2m1::scale_at(scales[c], i / 2));
          }
          const int word = first_word + i;
          uint8_t* slab = shared.dequantized[pipeline.stage][word / 2];
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            store(
                slab + swizzled(token, word % 2 * 64 + 16 * j),
                uint4{values[0].pair[j], values[1].pair[j], values[2].pair[j], values[3].pair[j]});
          }
        }
        fence_proxy_async();
        warp_arrive(full);
        shared.input_pipeline.release(pipeline);
      }
    });
  }

  // Sixteen wgmma, two for each word of codes. While one batch runs, the next is dequantised. The
  // words go in the order 0, 4, 1, 5, ..., so that the fourth wgmma has used every load from the
  // stage.
  template <class Release>
  __device__ __forceinline__ void multiply_stage(float (&sum)[Tokens / 2],
                                                 const Words<4> (&codes)[2][2],
                                                 const uint32_t (&scales)[2],
                                                 const FixedState<TokenStages>& tokens,
                                                 Release release_weights) const {
    const auto word_of = [](int step) { return step / 2 % 2 * 4 + step / 4; };
    const uint64_t b =
        describe<true>(cute::cast_smem_ptr_to_uint(shared.dequantized) / 16 & 0x3FFF) +
        tokens.stage * (4 * kSlabBytes / 16);
#pragma unroll
    for (int first = 0; first < 16; first += Batch) {
      uint32_t a[Batch][4];
#pragma unroll
      for (int i = 0; i < Batch; i += 2) {
        const int word = word_of(first + i);
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const e2m1::Pairs values =
              e2m1::dequantize(codes[r][word / 4][word % 4], e2m1::scale_at(scales[r], word / 2));
#pragma unroll
          for (int j = 0; j < 4; ++j) a[i + j / 2][j % 2 * 2 + r] = values.pair[j];
        }
        pin(a[i]), pin(a[i + 1]);
      }
      if (first == 0) shared.dequantized_pipeline.wait(tokens);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = first; step < first + Batch; ++step) {
        const int word = word_of(step), at = word / 2 * kSlabBytes + word % 2 * 64 + step % 2 * 32;
        start_from_registers<__half, Tokens>(sum, a[step - first], b + at / 16);
      }
      cute::warpgroup_commit_batch();
      if (first < 4 && first + Batch >= 4) release_weights();
      if (first + Batch < 16) cute::warpgroup_wait<1>();
    }
    // ptxas serialises every wgmma if one with A in registers outlives a loop's iteration.
    cute::warpgroup_wait<0>();
    pin(sum);
    shared.dequantized_pipeline.release(tokens);
  }

  __device__ __forceinline__ void multiply(int experts, int m) const {
    const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4, c = threadIdx.x % 4;
    FixedState<Stages> pipeline;
    FixedState<TokenStages> tokens;
    for_each_work_tile<false>(experts, [&](const WorkTile& work) {
      const int first_row = work.first_row + 64 * m;
      float sum[Tokens / 2] = {}, alpha = 0.f;
      if (skipped(work)) {
#pragma unroll 1
        for (int left = work.first ? atoms : 0; left > 0; left -= kAtoms, tokens.advance()) {
          shared.dequantized_pipeline.wait(tokens);
          shared.dequantized_pipeline.release(tokens);
        }
        if (!p.zero_skipped) return;
      } else {
        alpha = p.alpha[work.expert];
        // Offsets from a stage's start, kept in registers.
        uint32_t code_at[2] = {swizzled(row, 32 * c), swizzled(row, 32 * c + 16)};
        uint32_t scale_at[1] = {
            uint32_t(64 * 128 + c * nvfp4::kAtomBytes + nvfp4::offset_in_atom(first_row + row))};
        pin(code_at), pin(scale_at);
#pragma unroll 1
        for (int left = atoms; left > 0; left -= kAtoms, pipeline.advance(), tokens.advance()) {
          const auto* stage = reinterpret_cast<const uint8_t*>(&shared.weight[m][pipeline.stage]);
          Words<4> codes[2][2];
          uint32_t scales[2];
          shared.weight_pipeline[m].wait(pipeline);
#pragma unroll
          for (int r = 0; r < 2; ++r) {  // rows `row` and `row + 8`
            codes[r][0] = load<Words<4>>(stage + code_at[0] + r * 8 * 128);
            codes[r][1] = load<Words<4>>(stage + code_at[1] + r * 8 * 128);
            scales[r] = c < left ? load<uint32_t>(stage + scale_at[0] + r * 8 * 16) : 0;
          }
          multiply_stage(sum, codes, scales, tokens,
                         [&] { shared.weight_pipeline[m].release(pipeline); });
        }
      }

      // Two factors, because their product could overflow.
#pragma unroll
      for (float& value : sum) value = value * (e2m1::kHalfFactor * e2m1::kHalfFactor) * alpha;
      shared.store[m].write(
          sum, {p.out + int64_t{work.first_token} * p.n + first_row, p.n, p.n - first_row}, m);
    });
  }

  __device__ __forceinline__ void run() const {
    if (threadIdx.x < 32 && atoms > 0 && cute::elect_one_sync()) {
      prefetch_l2(p.tile_expert + params.row_blocks.divide(blockIdx.x));
      cute::prefetch_tma_descriptor(&params.weight);
      cute::prefetch_tma_descriptor(&params.input);
    }
    const unsigned warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warpgroup = warp / 4;
    shared.store[0].prepare();
    set_up_pipelines(warp);

    // Six warpgroups start with 80 registers a thread, too few for a consumer.
    constexpr bool kShareRegisters = Consumers == 4;
    if (warpgroup < Consumers) {
      if constexpr (kShareRegisters) cutlass::arch::warpgroup_reg_alloc<96>();
      multiply(fetch_experts(blockIdx.x), warpgroup);
    } else if (warpgroup == Consumers) {
      if constexpr (kShareRegisters) cutlass::arch::warpgroup_reg_dealloc<64>();
      dequantize_tokens(fetch_experts(blockIdx.x));
    } else {
      if constexpr (kShareRegisters) cutlass::arch::warpgroup_reg_dealloc<32>();
      if (warp % 4 < kWeightLoaders) load_weights(fetch_experts(blockIdx.x), warp % 4);
      if (warp % 4 == 3) load_tokens(fetch_experts(blockIdx.x));
    }
  }
};

template <class Gemm>
__global__ void __launch_bounds__(Gemm::kThreads, 1)
    tile_gemm(const __grid_constant__ TileParams params) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Gemm{params, *reinterpret_cast<typename Gemm::Shared*>(memory)}.run();
}

template <class Gemm, int Splits>
void add_tile_gemm(const TileKernel& kernel, const TileProblem& p, Plan& plan) {
  const int row_blocks = ceil_div(p.n, Gemm::kRows), work_tiles = p.tiles * row_blocks;
  const int stages = ceil_div(p.k / nvfp4::kAtomK, Gemm::kAtoms);
  TileParams params{p, Divisor(row_blocks), ceil_div(stages, Splits) * Gemm::kAtoms};
  // TMA cannot describe an empty tensor, and nothing is loaded from one.
  if (const int64_t bytes = p.k / 2; bytes > 0) {
    const int64_t rows = int64_t{p.tiles} * p.tile_rows;
    params.weight = params.input = box_map(plan, {p.input, bytes, rows, 1, bytes, 0}, p.tile_rows);
    if (p.experts > 0) {
      params.weight = box_map(plan, {p.weight, bytes, p.n, p.experts, bytes, p.weight_stride}, 64);
    }
  }
  plan.add(kernel.name.c_str(), tile_gemm<Gemm>,
           {.blocks = Blocks(Splits > 1 ? work_tiles : std::min(work_tiles, plan.gpu.sms), Splits),
            .threads = Gemm::kThreads,
            .shared_bytes = sizeof(typename Gemm::Shared),
            .cluster = Splits},
           params);
}

template <int Tokens, int Consumers, int Stages, int TokenStages, int Batch, int Splits = 1>
TileKernel tile_kernel() {
  using Gemm = TileGemm<Tokens, Consumers, Stages, TokenStages, Batch, (Splits > 1)>;
  static_assert(sizeof(typename Gemm::Shared) <= 227 * 1024);
  return {{concat("tiles_", Tokens, "x", Gemm::kRows, Splits > 1 ? concat("_split", Splits) : ""),
           Arch::kSm90, Tokens, Gemm::kRows},
          Splits,
          add_tile_gemm<Gemm, Splits>};
}

}  // namespace gmg::sm90
