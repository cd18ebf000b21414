// The epilogue that also takes the product back through SwiGLU; see SiluGradient.
//
// The sums leave through shared memory in subtiles, as in epilogue_fused.cuh. A thread then has
// eight adjacent columns of two rows, and fetches their preactivations one subtile ahead.
#pragma once

#include "kernels/shared/device/global_load.cuh"
#include "kernels/shared/epilogue/silu_backward.cuh"
#include "kernels/sm90/gemm/epilogue_fused.cuh"

namespace gmg::sm90::gemm {

template <class S>
class SiluGradientEpilogue : public FusedEpilogue<S> {
 protected:
  using E = FusedEpilogue<S>;
  using E::memory, E::p, E::warpgroup, E::number, E::subtile, E::thread, E::kRows, typename E::T,
      typename E::Accumulators;
  static_assert(S::kTokens % kRows == 0);

 public:
  using E::E;

  __device__ __forceinline__ void write(const Tile& tile, Accumulators& sum) {
    if (!through().dz) return E::write(tile, sum);
    if (tile.head > 0) return;
    this->renumber();
    this->add_low_rank(tile, sum);
    uint32_t pairs[2][S::kTokens / 4];
#pragma unroll
    for (int t = 0; t < 2; ++t) round_pairs(sum[t], pairs[t], kIsHalf<T>);
    const uint32_t written =
        swizzled(number % 32 / 16 * 8 + number % 8, thread() / 32 * 32 + number / 8 % 2 * 16);
    write_through(tile, [&](int index, uint32_t to) {
#pragma unroll
      for (int i = 0; i < 4 * S::kTokens / kRows; ++i) {
        const uint32_t* four = pairs[i / 2 % 2] + i / 4 * 8 + i % 2 * 4;
        if (i / 2 != index) continue;
        cute::SM90_U16x8_STSM_T::copy(four[0], four[1], four[2], four[3],
                                      *static_cast<cute::uint128_t*>(__cvta_shared_to_generic(
                                          to + written + i % 2 * 16 * 128)));
      }
    });
  }

 protected:
  // `stage(index, address)` stores the warpgroup's subtile of that index. The two boxes take turns.
  template <class Stage>
  __device__ __forceinline__ void write_through(const Tile& tile, Stage stage) {
    prefetch(tile);
    const uint32_t subtiles = cute::cast_smem_ptr_to_uint(memory.subtiles[warpgroup]);
    const uint32_t read = subtiles + swizzled(thread() / 8, number % 8 * 16);
    Row next[] = {request(tile, 0, 0), request(tile, 0, 1)};
#pragma unroll 1
    for (int index = 0; index / 2 * kRows < tile.rows; ++index) {
      subtile ^= kSubtileBytes;
      stage(index, subtiles + subtile);
      sync_threads<128>(1 + warpgroup);
      const Row own[] = {next[0], next[1]};
#pragma unroll
      for (int i = 0; i < 2; ++i) next[i] = request(tile, index + 1, i);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        differentiate(place_of(tile, index, i), own[i],
                      load_shared<Vector<T>>(read + subtile + i * 16 * 128));
    }
  }

 private:
  struct Place {
    uint32_t row, column;
    bool exists;
  };
  struct Row {
    Words<4> gate, up;
    uint32_t weight;
  };

  __device__ const SiluGradient& through() const { return p.epilogue.silu_gradient; }
  __device__ const T* z_at(uint32_t row, uint32_t column) const {
    return static_cast<const T*>(through().z) + uint64_t{row} * (2 * p.n) + column;
  }

  // Of this thread's i-th row in a subtile.
  __device__ __forceinline__ Place place_of(const Tile& tile, int index, int i) const {
    const int row = index / 2 * kRows + 16 * i + thread() / 8,
              column = tile.n + 128 * warpgroup + index % 2 * 64 + number % 8 * kVector;
    return {uint32_t(tile.out_row + row), uint32_t(column), row < tile.rows && column < p.n};
  }

  __device__ __forceinline__ void prefetch(const Tile& tile) const {
    const int column = tile.n + 128 * warpgroup + number % 2 * 64;
#pragma unroll 1
    for (int row = thread() / 4; row < tile.rows && column < p.n; row += 32)
      prefetch_l2(z_at(tile.out_row + row, column + number / 2 % 2 * p.n));
  }

  __device__ __forceinline__ Row request(const Tile& tile, int index, int i) const {
    const Place at = place_of(tile, index, i);
    const T* z = z_at(at.row, at.column);
    return {load_once(z, at.exists), load_once(z + p.n, at.exists),
            uint32_t(
                load_token(reinterpret_cast<const int*>(through().weight) + at.row, at.exists, 0))};
  }

  __device__ __forceinline__ void differentiate(const Place& at, const Row& row,
                                                const Vector<T>& dh) const {
    const SiluBackward<T> found(dh, bit_cast<Vector<T>>(row.gate), bit_cast<Vector<T>>(row.up),
                                __uint_as_float(row.weight));
    T* dz = static_cast<T*>(through().dz) + uint64_t{at.row} * (2 * p.n) + at.column;
    T* h = static_cast<T*>(p.out.data) + uint64_t{at.row} * uint32_t(p.n) + at.column;
    this->store_if(at.exists, dz, found.for_gate),
        this->store_if(at.exists, dz + p.n, found.for_up);
    this->store_if(at.exists, h, found.h);

    const float dot = sum_of_lanes<8>(at.exists ? found.dot : 0.f);
    if (at.exists && number % 8 == 0) {
      through().dots[uint64_t{at.row} * SiluGradient::parts_of(p.n) +
                     at.column / SiluGradient::kPartColumns] = dot;
    }
  }
};

// The backward pass sees the usual weights transposed, and only it needs the gradient.
template <class S>
using TrainingEpilogue = std::conditional_t<S::kWMajorK, FusedEpilogue<S>, SiluGradientEpilogue<S>>;

}  // namespace gmg::sm90::gemm
