// A row of the layer's input, and the shared expert's gate on it.
#pragma once

#include "common/operand.h"
#include "kernels/rows.h"
#include "kernels/shared/device/array.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/device/vector.cuh"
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

// By a whole warp: sigmoid(row * gate), for a gate of type T or FP32 that is aligned.
template <class T, bool Whole, class Row>
__device__ __forceinline__ float gate_of(const Row& row, const Array& gate, int k) {
  constexpr int kBatch = 4, kStep = 32 * kVector;
  const int first = threadIdx.x % 32 * kVector;
  float sum = 0.f;
  with_element_type<T>(gate, [&]<class G>(G* weights) {
#pragma unroll 1
    for (int at = kBatch * kStep + 4 * first; at < k; at += 4 * kStep) prefetch_l2(weights + at);
#pragma unroll 1
    for (int start = first; start < k; start += kBatch * kStep) {
      decltype(row.read(0, 0)) x[kBatch];
      Vector<G> w[kBatch];
#pragma unroll
      for (int i = 0, at = start; i < kBatch; ++i, at += kStep)
        x[i] = row.read(at, k - at), w[i] = Vector<G>::template read<Whole>(weights + at, k - at);
#pragma unroll
      for (int i = 0; i < kBatch * kVector; ++i)
        sum = fmaf(x[i / kVector][i % kVector], w[i / kVector][i % kVector], sum);
    }
  });
  return __fdividef(1.f, 1.f + __expf(-warp_sum(sum)));
}

// For a kernel that takes only aligned rows of 16 bits.
template <class T>
__device__ __forceinline__ float gate_of(const SkinnyGemm& up, int token) {
  const int k = up.weights.k;
  return gate_of<T, true>(PlainRow<T, true>{reinterpret_cast<const T*>(up.x) + int64_t{token} * k},
                          up.slots.gate, k);
}

}  // namespace gmg
