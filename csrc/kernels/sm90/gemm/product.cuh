// One stage's product on the tensor cores, with both operands in shared memory, on CuTe's atoms.
//
// An operand lies in lines of 128 bytes with the 128-byte swizzle. If k is its contiguous axis, a
// line is one row. Otherwise it is 64 rows at one k, and each 64 rows are a box of 64 lines.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "kernels/shared/device/bits.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace gmg::sm90::grouped {

inline constexpr int kBoxBytes = 64 * 128;

template <class Element, int N, bool WMajorK, bool XMajorK>
struct Atom;
template <class Element, int N>
struct RegisterAtom;

constexpr auto order(bool k) { return k ? detail::gmma::Major::K : detail::gmma::Major::MN; }

// clang-format off
#define GMG_ATOMS(N)                                                                 \
  template <bool W, bool X> struct Atom<__nv_bfloat16, N, W, X>                      \
      : detail::gmma::MMA_64x##N##x16_F32BF16BF16_SS<order(W), order(X)> {};         \
  template <bool W, bool X> struct Atom<__half, N, W, X>                             \
      : detail::gmma::MMA_64x##N##x16_F32F16F16_SS<order(W), order(X)> {};           \
  template <> struct Atom<__nv_fp8_e4m3, N, true, true>                              \
      : detail::gmma::MMA_64x##N##x32_F32E4M3E4M3_SS_TN<> {};                        \
  template <> struct RegisterAtom<__nv_bfloat16, N>                                  \
      : detail::gmma::MMA_64x##N##x16_F32BF16BF16_RS<order(true), order(true)> {};   \
  template <> struct RegisterAtom<__half, N>                                         \
      : detail::gmma::MMA_64x##N##x16_F32F16F16_RS<order(true), order(true)> {};
GMG_ATOMS(16) GMG_ATOMS(32) GMG_ATOMS(48) GMG_ATOMS(64) GMG_ATOMS(80) GMG_ATOMS(96) GMG_ATOMS(112)
GMG_ATOMS(128) GMG_ATOMS(144) GMG_ATOMS(160) GMG_ATOMS(176) GMG_ATOMS(192) GMG_ATOMS(208)
GMG_ATOMS(224) GMG_ATOMS(240) GMG_ATOMS(256)
#undef GMG_ATOMS
static_assert(sizeof(Atom<__half, 256, true, true>) > 0, "the list must reach the widest tile");
// clang-format on

template <bool MajorK>
__device__ __forceinline__ uint64_t describe(uint32_t address) {
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.leading_byte_offset_ = MajorK ? 1 : kBoxBytes / 16;
  descriptor.bitfield.stride_byte_offset_ = 8 * 128 / 16;
  descriptor.bitfield.layout_type_ = static_cast<uint8_t>(cute::SM90::GMMA::LayoutType::B128);
  descriptor.reg32_[0] += address;
  return descriptor;
}

// Starts sum (+)= w * x^T for `Tiles` times 64 rows of w and N rows of x. Addresses are in units of
// 16 bytes.
template <class Element, int N, bool WMajorK, bool XMajorK, int Tiles, int Registers>
__device__ __forceinline__ void start_product(float (&sum)[Tiles][Registers], uint32_t w,
                                              uint32_t x, bool adds) {
  using Scale = detail::gmma::ScaleOut;
  constexpr int kWStep = WMajorK ? 2 : 128, kXStep = XMajorK ? 2 : 128;
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      [&]<size_t... I>(std::index_sequence<I...>) {
        Atom<Element, N, WMajorK, XMajorK>::fma(
            describe<WMajorK>(w + tile * (kBoxBytes / 16) + step * kWStep),
            describe<XMajorK>(x + step * kXStep), sum[tile][I]...,
            step > 0 || adds ? Scale::One : Scale::Zero);
      }(std::make_index_sequence<N / 2>{});
    }
  }
  cute::warpgroup_commit_batch();
}

// One step of 32 bytes of k, with wgmma's A in registers. The caller fences and commits.
template <class Element, int N, int Registers>
__device__ __forceinline__ void start_from_registers(float (&sum)[Registers], const Words<4>& w,
                                                     uint32_t x, bool adds) {
  using Scale = detail::gmma::ScaleOut;
  [&]<size_t... I>(std::index_sequence<I...>) {
    RegisterAtom<Element, N>::fma(w[0], w[1], w[2], w[3], describe<true>(x), sum[I]...,
                                  adds ? Scale::One : Scale::Zero);
  }(std::make_index_sequence<N / 2>{});
}

// Adds a finished product to the sums, with one scale for a thread's row g and one for g + 8.
template <int Registers>
__device__ __forceinline__ void add_scaled(float (&sum)[Registers], float (&product)[Registers],
                                           float top, float bottom) {
#pragma unroll
  for (int i = 0; i < Registers; ++i) {
    cute::warpgroup_fence_operand(product[i]);
    sum[i] += product[i] * (i / 2 % 2 ? bottom : top);
    cute::warpgroup_fence_operand(sum[i]);
  }
}

// Calls `function.template operator()<N>()` for the least multiple of Step that holds `rows`.
template <int Min, int Max, int Step, class Function>
__device__ __forceinline__ void with_width(int rows, Function function) {
  if constexpr (Min == Max) {
    function.template operator()<Max>();
  } else if (constexpr int kMiddle = (Min + Max) / (2 * Step) * Step; rows <= kMiddle) {
    with_width<Min, kMiddle, Step>(rows, function);
  } else {
    with_width<kMiddle + Step, Max, Step>(rows, function);
  }
}

}  // namespace gmg::sm90::grouped
