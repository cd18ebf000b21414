// How the adapters' kernels read rows.
#pragma once

#include "kernels/shared/device/global_load.cuh"
#include "kernels/shared/device/vector.cuh"

namespace gmg {

// As Vector::read. Whole vectors pass L1 by, which then keeps the other operand.
template <bool Whole, class T>
__device__ __forceinline__ Words<4> stream_vector(const T* from, int count) {
  return Whole ? load_chunk(from, count > 0) : bit_cast<Words<4>>(Vector<T>::read(from, count));
}

}  // namespace gmg
