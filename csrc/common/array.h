// Small operands, such as ids and biases, whose dtype kernels look at only at run time.
#pragma once

#include <optional>

#include "common/math.h"
#include "common/tensor.h"

namespace gmg {

// Contiguous elements; absent where `data` is null.
struct Array {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  Array() = default;
  GMG_HOST_DEVICE Array(void* data, DType dtype) : data(data), dtype(dtype) {}
  explicit Array(const Tensor& tensor) : data(tensor.data), dtype(tensor.dtype) {}
  explicit Array(const std::optional<Tensor>& tensor) : Array(tensor ? Array(*tensor) : Array()) {}
};

// Memory to bring into L2, from a multiple of 16 bytes on.
struct Prefetch {
  static constexpr int kChunkBytes = 16 << 10;
  const uint8_t* data = nullptr;
  uint32_t chunks = 0;
};

}  // namespace gmg
