// The warpgroup-wide tensor-core product, on CuTe's atoms. Each of the four warps holds 16 rows of
// A and of the sum, laid out as in device/mma.cuh; the sum has four registers for every eight
// columns.
//
// In shared memory an operand lies in lines of 128 bytes with the 128-byte swizzle. If k is its
// contiguous axis, a line is one row. Otherwise it is 64 rows at one k, and each 64 rows are a box
// of 64 lines.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/arch/util.hpp>
#include <utility>

#include "kernels/shared/device/bits.cuh"

namespace gmg::sm90 {

namespace gmma = cute::SM90::GMMA;

inline constexpr int kBoxBytes = 64 * 128;

template <class Element, int N, bool WMajorK, bool XMajorK>
struct Atom;
template <class Element, int N>
struct RegisterAtom;

constexpr auto order(bool k) { return k ? gmma::Major::K : gmma::Major::MN; }

// clang-format off
#define GMG_ATOMS(N)                                                                 \
  template <bool W, bool X> struct Atom<__nv_bfloat16, N, W, X>                      \
      : gmma::MMA_64x##N##x16_F32BF16BF16_SS<order(W), order(X)> {};         \
  template <bool W, bool X> struct Atom<__half, N, W, X>                             \
      : gmma::MMA_64x##N##x16_F32F16F16_SS<order(W), order(X)> {};           \
  template <> struct Atom<__nv_fp8_e4m3, N, true, true>                              \
      : gmma::MMA_64x##N##x32_F32E4M3E4M3_SS_TN<> {};                        \
  template <> struct RegisterAtom<__nv_bfloat16, N>                                  \
      : gmma::MMA_64x##N##x16_F32BF16BF16_RS<order(true), order(true)> {};   \
  template <> struct RegisterAtom<__nv_fp8_e4m3, N>                                  \
      : gmma::MMA_64x##N##x32_F32E4M3E4M3_RS_TN<> {};                        \
  template <> struct RegisterAtom<__half, N>                                         \
      : gmma::MMA_64x##N##x16_F32F16F16_RS<order(true), order(true)> {};
GMG_ATOMS(16) GMG_ATOMS(32) GMG_ATOMS(48) GMG_ATOMS(64) GMG_ATOMS(80) GMG_ATOMS(96) GMG_ATOMS(112)
GMG_ATOMS(128) GMG_ATOMS(144) GMG_ATOMS(160) GMG_ATOMS(176) GMG_ATOMS(192) GMG_ATOMS(208)
GMG_ATOMS(224) GMG_ATOMS(240) GMG_ATOMS(256)
#undef GMG_ATOMS
static_assert(sizeof(Atom<__half, 256, true, true>) > 0, "the list must reach the widest tile");
// clang-format on

// An operand's descriptor. Addresses are in units of 16 bytes, and adding to it moves along.
template <bool MajorK>
__device__ __forceinline__ uint64_t describe(uint32_t address) {
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.leading_byte_offset_ = MajorK ? 1 : kBoxBytes / 16;
  descriptor.bitfield.stride_byte_offset_ = 8 * 128 / 16;
  descriptor.bitfield.layout_type_ = static_cast<uint8_t>(cute::SM90::GMMA::LayoutType::B128);
  descriptor.reg32_[0] += address;
  return descriptor;
}

// Starts sum (+)= w * x^T for `Tiles` times 64 rows of w and N rows of x.
template <class Element, int N, bool WMajorK, bool XMajorK, int Tiles, int Registers>
__device__ __forceinline__ void start_product(float (&sum)[Tiles][Registers], uint32_t w,
                                              uint32_t x, bool adds) {
  using Scale = gmma::ScaleOut;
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

// One step of 32 bytes of k, with wgmma's A in registers and `x` a descriptor. The caller fences
// and commits.
template <class Element, int N, int Registers>
__device__ __forceinline__ void start_from_registers(float (&sum)[Registers],
                                                     const uint32_t (&w)[4], uint64_t x,
                                                     bool adds = true) {
  using Scale = gmma::ScaleOut;
  [&]<size_t... I>(std::index_sequence<I...>) {
    RegisterAtom<Element, N>::fma(w[0], w[1], w[2], w[3], x, sum[I]...,
                                  adds ? Scale::One : Scale::Zero);
  }(std::make_index_sequence<N / 2>{});
}

// Adds a finished product to the sums, with one scale for a thread's row g and one for g + 8.
template <int Room, int Registers>
__device__ __forceinline__ void add_scaled(float (&sum)[Room], float (&product)[Registers],
                                           float top, float bottom) {
#pragma unroll
  for (int i = 0; i < Registers; ++i) {
    cute::warpgroup_fence_operand(product[i]);
    sum[i] += product[i] * (i / 2 % 2 ? bottom : top);
    cute::warpgroup_fence_operand(sum[i]);
  }
}

// Keeps the compiler from moving accesses to these registers across a wgmma fence or wait.
template <class T, int Count>
__device__ __forceinline__ void pin(T (&registers)[Count]) {
#pragma unroll
  for (T& value : registers) cute::warpgroup_fence_operand(value);
}

// After zeroing, this keeps ptxas from writing the zeros out again for each width of tile.
template <int Tiles, int Count>
__device__ __forceinline__ void pin_all(float (&sum)[Tiles][Count]) {
#pragma unroll
  for (auto& tile : sum) pin(tile);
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

}  // namespace gmg::sm90
