// A row of the layer's input, and the shared expert's gate on it.
#pragma once

#include "common/operand.h"
#include "kernels/rows.h"
#include "kernels/shared/device/array.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/device/vector.cuh"
#include "kernels/shared/epilogue/activation.cuh"
#include "kernels/shared/formats/e2m1.cuh"

namespace gmg {

// A row of values of type T. With `Whole`, it is aligned and made of whole vectors.
template <class T, bool Whole = false>
struct PlainRow {
  const T* values;

  __device__ __forceinline__ Vector<T> read(int at, int count) const {
    return Vector<T>::template read<Whole>(values + at, count);
  }
  __device__ float operator[](int at) const { return float(values[at]); }
};

// A row of an x that has values of type T, or E4M3 values with block scales.
template <class T>
class InputRow {
 public:
  __device__ __forceinline__ InputRow(const Operand& x, int group, int row)
      : x(x),
        values(x.data + group * x.group_stride + row * x.row_stride),
        scales(x.block_scales() + group * x.scale_group_stride + row * x.scale_row_stride) {}

  // As Vector::read, from a multiple of 8 on.
  __device__ __forceinline__ Vector<float> read(int at, int count) const {
    Vector<float> result{};
    if (count <= 0) return result;
    if (x.spec.bits == 16) {
      const auto own = Vector<T>::read(reinterpret_cast<const T*>(values) + at, count);
#pragma unroll
      for (int i = 0; i < kVector; ++i) result.value[i] = own[i];
      return result;
    }
    const Words<2> bytes = read_bytes<8>(values + at, count);
    const float scale = scales[at / kFp8Block * x.scale_k_stride];
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      result.value[i] = i < count ? float(e2m1::scale_at(bytes[i / 4], i % 4)) * scale : 0.f;
    return result;
  }

  __device__ __forceinline__ float operator[](int at) const {
    if (x.spec.bits == 16) return float(reinterpret_cast<const T*>(values)[at]);
    return float(e2m1::scale_at(values[at], 0)) * scales[at / kFp8Block * x.scale_k_stride];
  }

 private:
  const Operand& x;
  const uint8_t* const values;
  const float* const scales;
};

// This thread's share of row * gate, for a gate of type T or FP32 that is aligned. It has `Batch`
// loads of each in flight.
template <class T, bool Whole, int Threads, int Batch, class Row>
__device__ __forceinline__ float times_gate(const Row& row, const Array& gate, int k, int thread) {
  constexpr int kStep = Threads * kVector;
  const int first = thread * kVector;
  float sum = 0.f;
  with_element_type<T>(gate, [&]<class G>(G* weights) {
#pragma unroll 1
    for (int at = Batch * kStep + 4 * first; Batch > 1 && at < k; at += 4 * kStep)
      prefetch_l2(weights + at);
#pragma unroll 1
    for (int start = first; start < k; start += Batch * kStep) {
      decltype(row.read(0, 0)) x[Batch];
      Vector<G> w[Batch];
#pragma unroll
      for (int i = 0, at = start; i < Batch; ++i, at += kStep)
        x[i] = row.read(at, k - at), w[i] = Vector<G>::template read<Whole>(weights + at, k - at);
#pragma unroll
      for (int i = 0; i < Batch * kVector; ++i)
        sum = fmaf(x[i / kVector][i % kVector], w[i / kVector][i % kVector], sum);
    }
  });
  return sum;
}

// By a whole warp: sigmoid(row * gate).
template <class T, bool Whole, class Row>
__device__ __forceinline__ float gate_of(const Row& row, const Array& gate, int k) {
  return sigmoid(warp_sum(times_gate<T, Whole, 32, 4>(row, gate, k, threadIdx.x % 32)));
}

// For a kernel that takes only aligned rows of 16 bits.
template <class T>
__device__ __forceinline__ float gate_of(const SkinnyGemm& up, int token) {
  const int k = up.weights.k;
  return gate_of<T, true>(PlainRow<T, true>{reinterpret_cast<const T*>(up.x) + int64_t{token} * k},
                          up.slots.gate, k);
}

}  // namespace gmg
