// The gathering GEMMs on Hopper; kernels/fused_gemm.h says what they compute.
//
// They have the grouped GEMM's scheduler and pipeline. Gathered lines cannot be multicast, so the
// two blocks of a cluster share the other operand, and a tile is wide in that one. The warps are:
//
//   8 consumers   in two warpgroups, which also run the epilogue
//   1 loader        loads one operand by TMA
//   1 scheduler     reads the groups' ends and lists the block's tiles
//   2 gather threads     copy the other operand, and any block scales
#pragma once

#include "kernels/sm90/gemm/epilogue_silu_gradient.cuh"
#include "kernels/sm90/gemm/kernel.cuh"
#include "kernels/sm90/gemm/mainloop_dequant.cuh"
#include "kernels/sm90/gemm/mainloop_fp8_gather.cuh"
#include "kernels/sm90/gemm/producer_gather.cuh"
#include "kernels/sm90/gemm/producer_gather_k.cuh"
#include "kernels/sm90/gemm/scheduler_dependent.cuh"

namespace gmg::sm90::fused {

template <class S, bool WMajorK>
__device__ __forceinline__ void multiply(const Block<S>& block, int warpgroup) {
  if constexpr (S::kSplitsK) {
    grouped::DenseMainloop<S, false, false, Epilogue<S>>{block, warpgroup}.run();
  } else if constexpr (S::kFp8) {
    Fp8GatherMainloop<S>{block, warpgroup}.run();
  } else if constexpr (S::kDequantizes) {
    DequantMainloop<S>{block, warpgroup}.run();
  } else {
    // The backward pass sees the usual weights transposed.
    using EpiloguePart = std::conditional_t<WMajorK, Epilogue<S>, SiluGradientEpilogue<S>>;
    grouped::DenseMainloop<S, WMajorK, true, EpiloguePart>{block, warpgroup}.run();
  }
}

template <class S, bool WMajorK>
__global__ void __launch_bounds__(S::kThreads, 1)
    fused_gemm(const __grid_constant__ Params params) {
  using TmaProducer = std::conditional_t<S::kSplitsK, GatherKProducer<S>, GatherProducer<S>>;
  const Block<S> block = grouped::block_of<S>(params);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  grouped::set_up(block, warp, S::kNeedsFence ? 1 + kGatherThreads : 2, 1 + kGatherThreads / 32,
                  kGatherThreads);

  if (warp < 8) {
    cutlass::arch::warpgroup_reg_alloc<S::kScaled && S::kTokens <= 96 ? 232 : 224>();
    multiply<S, WMajorK>(block, warp / 4);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<S::kScaled && S::kTokens <= 96 ? 40 : 56>();
    if (warp == 8) {
      if constexpr (S::kSplitsK) {
        TmaProducer{block}.load_stages();
      } else {
        TmaProducer{block}.template load_stages<WMajorK>();
      }
    } else if (warp == 9) {
      const bool is_dependent = !S::kSplitsK && !S::kFp8 && params.fusion.dependency.counters;
      is_dependent ? DependentScheduler<S>{{block}}.run() : grouped::Scheduler<S>{block}.run();
    } else {
      TmaProducer{block}.gather_stages();
    }
  }
  grouped::leave(block);
}

template <class S>
void launch_fused_gemm(const GemmProblem& p, const Fusion& fusion, const GemmSchedule& s,
                       const Stream& stream) {
  using Element = typename S::Element;
  Params params{{s, p}, fusion};
  const Grid grid = grouped::grid_of<S>(p, s);
  if constexpr (S::kSplitsK) {
    params.w = box_map(
        grouped::matrices_of<Element>(s.shares_w ? p.w : p.x, s.shares_w ? p.n : p.rows, p.k, 1),
        64 / s.cluster);
    launch<fused_gemm<S, false>>(stream, grid, params);
  } else {
    ByteMatrices w = grouped::matrices_of<Element>(p.w, p.n, p.k, p.groups);
    if (S::kDequantizes) w.row_bytes = int64_t{p.k} * bits_of(S::kFormat) / 8;
    params.w = box_map(w, 64, S::kLineBytes, true);
    if (S::kFp4 && s.loads_scales) {
      const int64_t row = p.k * S::kScaleBytes / S::kStageK;
      params.x[0] =
          box_map({p.packed.scale, row, p.n, p.groups, row, p.n * row}, 64, S::kScalePitch);
    }
    if constexpr (!S::kDequantizes && !S::kFp8) {
      if (!p.w.k_major) return launch<fused_gemm<S, false>>(stream, grid, params);
    }
    launch<fused_gemm<S, true>>(stream, grid, params);
  }
}

template <class S>
FusedKernel kernel_of() {
  const DType dtype = S::kFp8 ? DType::kE4M3 : kDTypeOf<typename S::Element>;
  const char* kind = S::kSplitsK ? "gradient"
                     : S::kFormat == WeightFormat::kDense
                         ? "dense"
                         : source_name(GemmSource::kDequantized, S::kFormat);
  return {concat("fused_", kind, "_", dtype, "_", S::kTokens),
          dtype,
          S::kFormat,
          S::kSplitsK,
          S::kFp4 && !S::kCopiesScales,
          S::kWeightRows,
          S::kTokens,
          S::kStep,
          sizeof(typename Block<S>::Memory),
          S::kWBytes,
          128 * S::kXBlocks,
          launch_fused_gemm<S>};
}

// The shapes that instances use. FP8 weights need registers for each stage's own sums.
template <class Element, WeightFormat Format = WeightFormat::kDense>
using Rows = RowShape<Element,
                      Format == WeightFormat::kFp8     ? 96
                      : Format == WeightFormat::kDense ? 160
                                                       : 144,
                      Format, Format == WeightFormat::kDense ? 1 : 2>;
// With few rows there is room for lines of 128 bytes of FP4, which take TMA half as many requests.
template <class Element, WeightFormat Format>
using FewRows = RowShape<Element, 64, Format, Format == WeightFormat::kFp8 ? 2 : 4>;
using Fp8Rows = RowShape<__nv_fp8_e4m3, 128, WeightFormat::kDense, 1, Consumers::kUnswapped>;

}  // namespace gmg::sm90::fused
