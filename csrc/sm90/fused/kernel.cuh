// The gathering GEMMs on Hopper; core/fused_gemm.h says what they compute.
//
// They have the grouped GEMM's scheduler and ring. Gathered lines cannot be multicast, so the two
// blocks of a cluster share the other operand, and a tile is wide in that one. The warps are:
//
//   8 multipliers   in two warpgroups, which also run the epilogue
//   1 loader        loads one operand by TMA
//   1 scheduler     reads the groups' ends and lists the block's tiles
//   2 gatherers     copy the other operand, and any block scales
#pragma once

#include "sm90/fused/decoder.cuh"
#include "sm90/fused/fp8_multiplier.cuh"
#include "sm90/fused/gradient_loader.cuh"
#include "sm90/fused/relay.cuh"
#include "sm90/fused/row_loader.cuh"
#include "sm90/fused/silu_epilogue.cuh"
#include "sm90/grouped/kernel.cuh"

namespace gmg::sm90::fused {

template <class S, bool WMajorK>
__device__ __forceinline__ void multiply(const Block<S>& block, int team) {
  if constexpr (S::kSplitsK) {
    grouped::Multiplier<S, false, false, Epilogue<S>>{block, team}.run();
  } else if constexpr (S::kFp8) {
    Fp8Multiplier<S>{block, team}.run();
  } else if constexpr (S::kDecodes) {
    Decoder<S>{block, team}.run();
  } else {
    // The backward pass sees the usual weights transposed.
    using Finisher = std::conditional_t<WMajorK, Epilogue<S>, SiluEpilogue<S>>;
    grouped::Multiplier<S, WMajorK, true, Finisher>{block, team}.run();
  }
}

template <class S, bool WMajorK>
__global__ void __launch_bounds__(S::kThreads, 1)
    fused_gemm(const __grid_constant__ Params params) {
  using Loader = std::conditional_t<S::kSplitsK, GradientLoader<S>, RowLoader<S>>;
  const Block<S> block = grouped::block_of<S>(params);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  grouped::set_up(block, warp, S::kNeedsFence ? 1 + kGatherers : 2, 1 + kGatherers / 32,
                  kGatherers);

  if (warp < 8) {
    cutlass::arch::warpgroup_reg_alloc<S::kScaled && S::kTokens <= 96 ? 232 : 224>();
    multiply<S, WMajorK>(block, warp / 4);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<S::kScaled && S::kTokens <= 96 ? 40 : 56>();
    if (warp == 8) {
      if constexpr (S::kSplitsK) {
        Loader{block}.load_stages();
      } else {
        Loader{block}.template load_stages<WMajorK>();
      }
    } else if (warp == 9) {
      const bool relays = !S::kSplitsK && !S::kFp8 && params.fusion.relay.counters;
      relays ? RelayScheduler<S>{{block}}.run() : grouped::Scheduler<S>{block}.run();
    } else {
      Loader{block}.gather_stages();
    }
  }
  grouped::leave(block);
}

template <class S>
void launch_fused_gemm(const GroupedGemm& p, const Fusion& fusion, const GemmSchedule& s,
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
    if (S::kDecodes) w.row_bytes = int64_t{p.k} * bits_of(S::kFormat) / 8;
    params.w = box_map(w, 64, S::kLineBytes, true);
    if (S::kFp4 && s.loads_scales) {
      const int64_t row = p.k * S::kScaleBytes / S::kStageK;
      params.x[0] =
          box_map({p.packed.scale, row, p.n, p.groups, row, p.n * row}, 64, S::kScalePitch);
    }
    if constexpr (!S::kDecodes && !S::kFp8) {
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
                         : source_name(GemmSource::kDecoded, S::kFormat);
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
using Fp8Rows = RowShape<__nv_fp8_e4m3, 128, WeightFormat::kDense, 1, GemmTeams::kRowsFirst>;

}  // namespace gmg::sm90::fused
