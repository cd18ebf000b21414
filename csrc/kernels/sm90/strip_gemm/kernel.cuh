// A layer's GEMM for a few rows, with the very bits of the gathering GEMM in sm90/gemm.
//
// Batch invariance rules out splitting K, and that GEMM's tiles of 256 weight rows leave most SMs
// idle on a few tokens. Here a block takes a strip of 16 weight rows through all
// of K. On Hopper mma.sync rounds as wgmma does, so it only has to take the same 16 values of K in
// each step, the steps in the same order, and to repeat FusedEpilogue's arithmetic.
//
// Dequantising takes far longer than multiplying. So where the SMs have room, several warps take
// the stages in turn: each prepares its own, and only then waits for the sums of the one before.
#pragma once

#include <bit>

#include "kernels/gemm.h"
#include "kernels/shared/device/array.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/device/sync.cuh"
#include "kernels/shared/epilogue/activation.cuh"
#include "kernels/shared/formats/fp8.cuh"
#include "kernels/shared/formats/fragment.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace gmg::sm90 {

inline constexpr int kStripRows = 16, kStripTokens = 4, kStripWarps = 4, kStripWarpsOnSm = 16;

// `Turns` if a block may have several warps.
template <class T, class F, bool Turns = false>
struct Strip {
  // A stage holds 128 bytes of each weight row, their scales, and that much of K for each token.
  static constexpr int kStageK = 1024 / F::kBits, kScalePitch = F::kFloatScales ? 72 : 24,
                       kScalesAt = kStripRows * 128, kXAt = kScalesAt + kStripRows * kScalePitch,
                       kXChunks = kStageK / 8, kXPitch = 16 * kXChunks + (F::kBits == 16 ? 16 : 64);
  static constexpr int kMaxWarps = Turns ? kStripWarps : 1;

  const GemmProblem& p;
  const int group, first, count;  // of the rows of x
  const int lane = lane_id(), g = lane / 4, c = lane % 4;
  const Activation& activation = p.epilogue.activation;

  // With a gate, lines 0 to 7 are gate's and lines 8 to 15 the matching ones of up.
  __device__ __forceinline__ int weight_row(int line) const {
    if (activation.halves()) return 8 * blockIdx.x + line % 8 + line / 8 * (p.n / 2);
    return kStripRows * blockIdx.x + (activation.interleaved ? 2 * (line % 8) + line / 8 : line);
  }

  // How far into a word a line's scale bytes start. A stage gets the aligned words around them.
  __device__ int scale_offset(int line) const {
    return weight_row(line) * uint32_t(p.w.scale_groups.row_bytes) % 4;
  }

  // One lane's addresses.
  struct Sources {
    const uint8_t *w[4], *scales, *x[kStripTokens];
  };

  __device__ __forceinline__ Sources sources() const {
    Sources from{};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      from.w[i] =
          p.w.values_of(group) + weight_row(lane / 8 + 4 * i) * p.w.row_stride + lane % 8 * 16;
    const int row = weight_row(lane % 16);
    if constexpr (F::kGroupK > 0) {
      from.scales = p.w.scale_bytes_of(group) + (int64_t{row} * p.w.scale_groups.row_bytes & ~3);
    } else if constexpr (F::kBlockScales) {
      from.scales = reinterpret_cast<const uint8_t*>(p.w.block_scale(group, row, 0));
    }
#pragma unroll
    for (int i = 0; i < kStripTokens; ++i) {
      const int own = first + min(i, count - 1);
      from.x[i] = p.x.data + (p.x.gather ? p.x.gather[own] : own) * p.x.row_stride + 16 * lane;
    }
    return from;
  }

  // The first stages' weights, and their scales.
  __device__ __forceinline__ void prefetch(const Sources& from) const {
    const int n = weight_row(lane % 16);
#pragma unroll
    for (const uint8_t* line : from.w) {
      if (lane % 8 * kStageK < p.k) prefetch_l2(line + lane % 8 * (128 - 16));
    }
    if (p.w.scale) prefetch_l2(from.scales);
    if (p.w.row_scale) prefetch_l2(p.w.scale_of_row(group, n));
  }

  __device__ __forceinline__ void fill(uint32_t stage, const Sources& from, uint32_t k) const {
    const int left = p.k - int(k);
    if (left <= 0) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      copy16(stage + chunk_offset<128>(lane / 8 + 4 * i, lane % 8), from.w[i] + k / 8 * F::kBits,
             lane % 8 * (kStageK / 8) < left);
    }
    const uint32_t scales = stage + kScalesAt + lane % 16 * kScalePitch;
    if constexpr (F::kFloatScales) {
      F::copy_groups(p.w, scales, from.scales + scale_offset(lane % 16), true, k, kStageK,
                     lane / 16, 2);
    } else if constexpr (F::kGroupK > 0) {
#pragma unroll
      for (int i = 0; i <= kStageK / F::kGroupK; i += 8) {
        const int byte = i + lane / 16 * 4,
                  bytes = min(max(left / F::kGroupK + scale_offset(lane % 16) - byte, 0), 4);
        copy4_first(scales + byte, from.scales + (bytes > 0 ? k / F::kGroupK + byte : 0), bytes);
      }
    } else if constexpr (F::kBlockScales) {
      if (p.w.scale && lane < 16) copy4(scales, from.scales + 4 * (k / kFp8Block), true);
    }
#pragma unroll
    for (int i = 0; i < kStripTokens; ++i) {
      copy16_if(i < count && lane < kXChunks, stage + kXAt + i * kXPitch + 16 * lane,
                from.x[i] + 2 * k, 8 * lane < left);
    }
  }

  // Columns past the last token repeat it. `await_sums()` comes before they are used.
  template <class Await>
  __device__ __forceinline__ void multiply(uint32_t stage, float (&sum)[4],
                                           RunningScale (&running)[2], Await await_sums) const {
    const auto weights = [&](int step) {
      return load_matrices(stage + chunk_offset<128>(lane % 16, 2 * step + lane / 16));
    };
    const auto permuted_x = [&](int chunk) {
      return k_permuted(
          load_shared<uint4>(stage + kXAt + min(g, count - 1) * kXPitch + 64 * chunk + 16 * c));
    };
    const uint32_t scales = stage + kScalesAt + g * kScalePitch;
    if constexpr (F::kBits == 16) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const Words<4> a = weights(step),
                       b = load_matrices(stage + kXAt + min(lane % 8, count - 1) * kXPitch +
                                         step / 2 * 64 + lane / 8 * 16);
        mma<T>(sum, a[0], a[1], a[2], a[3], b[step % 2 * 2], b[step % 2 * 2 + 1]);
      }
    } else if constexpr (F::kBlockScales) {
      e2m1::Pairs a[4][2], x[4];
      float own[2];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int chunk = i / 2, r = i % 2;
        a[chunk][r] = F::template dequantize<T>(load_shared<uint2>(
            stage + chunk_offset<128>(g + 8 * r, 2 * chunk + c / 2) + c % 2 * 8));
        x[chunk] = permuted_x(chunk), own[r] = load_shared<float>(scales + 8 * r * kScalePitch);
        if (Turns) pin(a[chunk][r].pair), pin(x[chunk].pair);
      }
      await_sums();
#pragma unroll
      for (int r = 0; r < 2 && p.w.scale; ++r) {
        const float factor = running[r].move_to(own[r]);
        sum[2 * r] *= factor, sum[2 * r + 1] *= factor;
      }
#pragma unroll
      for (int chunk = 0; chunk < 4; ++chunk) mma_pairs<T>(sum, a[chunk][0], a[chunk][1], x[chunk]);
    } else {
      const auto staged = [&](int r) -> StagedScales {
        return {scales + 8 * r * kScalePitch, F::scale_selector(scale_offset(g + 8 * r))};
      };
      GroupScales<T, F, 2> own;
      e2m1::Pairs a[8][2];
      const auto add = [&](int chunk) {
        mma_pairs<T>(sum, a[chunk][0], a[chunk][1], permuted_x(chunk));
      };
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const Words<4> codes = weights(pair);
        own.read(p.w.scale_groups, staged, pair, false);
#pragma unroll
        for (int odd = 0, chunk = 2 * pair; odd < 2; ++odd, ++chunk) {
          a[chunk][0] = own.dequantize(0, codes[2 * odd], chunk);
          a[chunk][1] = own.dequantize(1, codes[2 * odd + 1], chunk);
          Turns ? (pin(a[chunk][0].pair), pin(a[chunk][1].pair)) : add(chunk);
        }
      }
      await_sums();
#pragma unroll
      for (int chunk = 0; chunk < 8 && Turns; ++chunk) add(chunk);
    }
  }

  __device__ __forceinline__ void store(int row, int column, float value) const {
    if (p.epilogue.permutes_out) column = k_permuted_place(column);
    static_cast<T*>(p.out.data)[row * p.out_row_stride + column] = value;
  }

  __device__ __forceinline__ void write(int row, float top, float bottom) const {
    const EpilogueArgs& epilogue = p.epilogue;
    float values[] = {top, bottom};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int n = weight_row(g + 8 * half);
      float& value = values[half];
      if constexpr (F::kBits < 16)
        value = __fmul_rn(
            value, F::template kFactor<T> * (p.w.row_scale ? *p.w.scale_of_row(group, n) : 1.f));
      if (epilogue.preactivation)
        static_cast<T*>(epilogue.preactivation)[int64_t{row} * p.n + n] = value;
      if (epilogue.row_weight) value = __fmul_rn(value, epilogue.row_weight[row]);
      if (epilogue.bias.data)
        value = __fadd_rn(value, read_float(epilogue.bias, int64_t{group} * p.n + n));
      if (!activation.gated())
        store(row, n, activation.is_none() ? value : ungated(activation, value));
    }
    if (!activation.gated()) return;
    store(row, 8 * blockIdx.x + g,
          activation.is_silu() ? tanh_silu(values[0]) * values[1]
                               : activate(activation, values[0], values[1]));
  }

  __device__ __forceinline__ void run(uint32_t memory, uint32_t stage_bytes) const {
    __shared__ float4 passed[1 + F::kBlockScales][32];
    const uint32_t warps = kMaxWarps > 1 ? blockDim.x / 32 : 1, ahead = kGemmMaxStages / warps - 1;
    const uint32_t warp = kMaxWarps > 1 ? __shfl_sync(~0u, threadIdx.x / 32, 0) : 0,
                   stages = ceil_div(p.k, kStageK);
    const Sources from = sources();
    if (warp == 0) prefetch(from);
    grid_dependency_wait();
    // A short K has memory only for its own stages.
    const auto place = [&](uint32_t i) { return memory + i % kGemmMaxStages * stage_bytes; };
    const auto request = [&](uint32_t i) { fill(place(i), from, i * kStageK), commit_copies(); };
#pragma unroll 1
    for (int i = 0; i < ahead; ++i) request(warp + i * warps);
    float sum[4] = {};
    RunningScale running[2];
#pragma unroll 1
    for (uint32_t i = warp; i < stages; i += warps) {
      // A lone warp has stages to spare, and saves a barrier by refilling later.
      if (Turns) __syncwarp(), request(i + ahead * warps);
      wait_for_copies<kGemmMaxStages - 2>(ahead - !Turns);
      __syncwarp();
      if (!Turns) request(i + ahead);
      multiply(place(i), sum, running, [&] {
        if (warps == 1 || i == 0) return;
        with_width<0, kMaxWarps - 1, 1>(warp, [&]<int Warp>() { sync_threads<64>(Warp); });
        const float4 so_far = passed[0][lane];
        sum[0] = so_far.x, sum[1] = so_far.y, sum[2] = so_far.z, sum[3] = so_far.w;
        if constexpr (F::kBlockScales) {
          const float4 both = passed[1][lane];
          running[0] = {both.x, both.y}, running[1] = {both.z, both.w};
        }
      });
      if (warps == 1 || i + 1 == stages) continue;
      passed[0][lane] = {sum[0], sum[1], sum[2], sum[3]};
      if constexpr (F::kBlockScales)
        passed[1][lane] = {running[0].unit, running[0].least, running[1].unit, running[1].least};
      // A barrier's number must be a constant, or the block takes all 16 and few blocks fit.
      with_width<0, kMaxWarps - 1, 1>((warp + 1) & (warps - 1), [&]<int Warp>() {
        asm volatile("bar.arrive %0, 64;" ::"n"(Warp) : "memory");
      });
    }
    if (warp != ((stages - 1) & (warps - 1))) return;
#pragma unroll
    for (int i = 0; i < 4 && F::kBlockScales && p.w.scale; ++i) sum[i] *= running[i / 2].unit;
#pragma unroll 1
    for (int odd = 0; odd < 2 && 2 * c + odd < count; ++odd)
      write(first + 2 * c + odd, odd ? sum[1] : sum[0], odd ? sum[3] : sum[2]);
  }
};

// There is a block for each strip and each sorted row. Those whose row starts a run of `tokens`
// within its group take that run.
template <class T, class F, bool Turns>
__global__ void __launch_bounds__(Turns ? 32 * kStripWarps : 32,
                                  Turns ? kStripWarpsOnSm / kStripWarps : 1)
    strip_gemm(const __grid_constant__ GemmProblem p, int tokens, int stage_bytes) {
  extern __shared__ __align__(128) uint8_t memory[];
  // A layer's down projection follows a kernel that has waited for the sort.
  if (p.x.gather || !p.batch_invariant) grid_dependency_wait();
  launch_dependents();
  const int row = blockIdx.y;
  int group = 0, begin = 0, end = INT32_MAX;
#pragma unroll 8
  for (int other = lane_id(); other < p.groups; other += 32) {
    const int its_end = static_cast<const int*>(p.sizes.data)[other];
    group += its_end <= row, begin = its_end <= row ? its_end : begin;
    end = its_end <= row ? end : min(end, its_end);
  }
  group = __reduce_add_sync(~0u, group), begin = __reduce_max_sync(~0u, begin);
  end = __reduce_min_sync(~0u, end);
  if (group == p.groups || (row - begin) % tokens > 0) return grid_dependency_wait();
  Strip<T, F, Turns>{p, group, row, min(tokens, end - row)}.run(__cvta_generic_to_shared(memory),
                                                                stage_bytes);
}

template <class T, WeightFormat F>
GemmKernel strip_kernel() {
  return {{kernel_name("gemm_strips", F::kSpec.name, kDTypeOf<T>), Arch::kSm90, kStripTokens,
           kStripRows},
          kDTypeOf<T>,
          F::kSpec,
          Producer::kStrips,
          Consumers::kCooperative,
          false,
          false,
          1,
          0,
          Strip<T, F>::kXAt,
          Strip<T, F>::kXPitch,
          estimate_strips,
          [](const GemmKernel& kernel, const GemmProblem& p, const GemmSchedule& s, Plan& plan) {
            constexpr bool kQuantized = F::kBits < 16;
            const int64_t room = kStripWarpsOnSm * plan.gpu.sms / (int64_t{s.n_blocks} * p.rows);
            const int warps = std::bit_floor<unsigned>(
                std::clamp<int64_t>(room, 1, kQuantized ? std::min(kStripWarps, s.stages) : 1));
            plan.add(kernel.name.c_str(),
                     warps > 1 ? strip_gemm<T, F, kQuantized> : strip_gemm<T, F, false>,
                     {.blocks = {s.n_blocks, p.rows},
                      .threads = 32 * warps,
                      .shared_bytes = s.stages * s.stage_bytes,
                      .pdl = p.pdl},
                     p, s.tokens, s.stage_bytes);
          }};
}

}  // namespace gmg::sm90
