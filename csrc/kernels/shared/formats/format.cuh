// All that device code knows of a weight format is one struct, in a header of its own.
//
// With E2M1 codes, it has:
//
//   scale<T>(bytes, index)     one of the two scales in the low 16 bits, ready to multiply by; with
//                              one scale for 32 values there is only that one. T may be float
//   dequantize(codes, scale)   eight values, as e2m1::Pairs
//   scale_selector(offset), scale_pair<T>(low, high, selector, pair)    see fragment.cuh
//
// float_scales.cuh says what a format with float scales has in place of those. Kernels take either
// kind through GroupScales, RunScales and PrefetchedScales. warp_tile.cuh lists what the skinny
// GEMM needs beside, and sm90/gemm/mainloop_w4a8.cuh what FP8 activations need.
#pragma once

#include <concepts>

#include "common/operand.h"
#include "kernels/shared/device/elements.cuh"

namespace gmg {

// The format's row of the table, as constants that device code can use.
template <int Number>
struct FormatOf {
  static constexpr QuantSpec kSpec = kQuantSpecs[Number];
  static constexpr int kBits = kSpec.bits, kGroupK = kSpec.group_k();
  static constexpr bool kBlockScales = kSpec.has_block_scales(), kTransposed = false,
                        kRagged = false;
  static constexpr bool kWideScales = kSpec.has_wide_scales(),
                        kFloatScales = kSpec.has_float_scales();

  // Where the scale of value k lies among its row's.
  __device__ static uint32_t scale_byte(const ScaleGroups& groups, uint32_t k) {
    return kFloatScales ? groups.byte(k) : k / (kGroupK ? kGroupK : kFp8Block) * (kGroupK ? 1 : 4);
  }

  // The dequantisation factor: what sums of values of type T must be multiplied by.
  template <class T>
  static constexpr float kFactor = 1.f;
};

// The skinny GEMM applies wide scales to FP32 sums, and so needs no factor for them.
template <class F, class T>
inline constexpr float kSkinnyFactor = F::kWideScales ? 1.f : F::template kFactor<T>;

// The decode kernels need rows at multiples of 16 bytes. For a format whose rows may be
// odd multiples of 8 bytes, they are compiled once more, for this form of it.
template <class F>
concept HasRaggedForm = requires { typename F::RaggedForm; };

template <class F>
concept WeightFormat =
    requires {
      { F::kSpec } -> std::same_as<const QuantSpec&>;
      F::template kFactor<__half>;
    } && (F::kGroupK == 0 || F::kFloatScales || requires(uint32_t word) {
      F::dequantize(word, F::template scale<__nv_bfloat16>(word, 0));
      F::template scale_pair<__nv_bfloat16>(word, word, F::scale_selector(word), 0);
    });

}  // namespace gmg
