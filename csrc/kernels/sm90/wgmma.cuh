// The warpgroup-wide tensor-core product with A in registers, on CuTe's atoms, and the fences
// that every wgmma's registers need.
//
// Each of the four warps holds 16 rows of A and of the sum, laid out as in
// kernels/shared/device/mma.cuh; the sum has four registers for every eight columns.
#pragma once

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/arch/util.hpp>
#include <utility>

namespace gmg::sm90 {

// Describes B: rows of 128 bytes of K with the 128-byte swizzle. Add bytes / 16 to move along.
__device__ __forceinline__ uint64_t swizzled_operand(const void* tile) {
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.start_address_ = cute::cast_smem_ptr_to_uint(tile) / 16;
  descriptor.bitfield.leading_byte_offset_ = 1;
  descriptor.bitfield.stride_byte_offset_ = 8 * 128 / 16;
  descriptor.bitfield.layout_type_ = static_cast<uint8_t>(cute::SM90::GMMA::LayoutType::B128);
  return descriptor;
}

namespace detail {

namespace gmma = cute::SM90::GMMA;

template <int N>
struct HalfAtom;
template <>
struct HalfAtom<16> : gmma::MMA_64x16x16_F32F16F16_RS<gmma::Major::K, gmma::Major::K> {};
template <>
struct HalfAtom<64> : gmma::MMA_64x64x16_F32F16F16_RS<gmma::Major::K, gmma::Major::K> {};

template <class Atom, size_t... I>
__device__ __forceinline__ void apply(float* sum, const uint32_t (&a)[4], uint64_t b,
                                      std::index_sequence<I...>) {
  Atom::fma(a[0], a[1], a[2], a[3], b, sum[I]...);
}

}  // namespace detail

// sum (64 x 2 * Registers) += A (64 x 16) * B, in FP16.
template <int Registers>
__device__ __forceinline__ void wgmma_half(float (&sum)[Registers], const uint32_t (&a)[4],
                                           uint64_t b) {
  detail::apply<detail::HalfAtom<2 * Registers>>(sum, a, b, std::make_index_sequence<Registers>{});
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

}  // namespace gmg::sm90
