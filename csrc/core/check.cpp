#include "core/check.h"

#include <algorithm>

namespace gmg {

void require_dtype(const Tensor& tensor, std::initializer_list<DType> allowed) {
  if (std::ranges::find(allowed, tensor.dtype) != allowed.end()) return;
  std::string names;
  for (DType dtype : allowed) names += concat(names.empty() ? "" : " or ", dtype);
  require(false, tensor.name, "dtype must be ", names, "; got ", tensor.dtype);
}

void require_dim(const Tensor& tensor, int dim, const char* form) {
  require(tensor.dim() == dim, tensor.name, "shape must be ", form, "; got ", tensor.sizes);
}

void require_shape(const Tensor& tensor, Shape sizes, const char* form) {
  require(std::ranges::equal(tensor.sizes, sizes), tensor.name, "shape must be ", form, " = ",
          sizes, "; got ", tensor.sizes);
}

void require_shape(const Tensor& tensor, std::initializer_list<int64_t> sizes, const char* form) {
  require_shape(tensor, Shape(sizes.begin(), sizes.size()), form);
}

int require_int(int64_t size, const char* argument, const char* what) {
  // Half of the range, so that rounding up to a tile cannot overflow.
  constexpr int64_t kLimit = int64_t{1} << 30;
  require(size <= kLimit, argument, what, " must be at most ", kLimit, "; got ", size);
  return static_cast<int>(size);
}

void require_no_overlap(const Tensor& written, std::initializer_list<const Tensor*> others) {
  const auto begin = reinterpret_cast<uintptr_t>(written.data), end = begin + written.extent();
  for (const Tensor* other : others) {
    if (!other) continue;
    const auto start = reinterpret_cast<uintptr_t>(other->data), stop = start + other->extent();
    require(std::max(begin, start) >= std::min(end, stop), written.name,
            "must not share memory with another argument; it overlaps ", other->name);
  }
}

void require_aligned(const Tensor& tensor, int64_t bytes) {
  require_layout(tensor.is_aligned(bytes) || tensor.numel() == 0, tensor,
                 "must start at a multiple of ", bytes, " bytes");
}

void require_contiguous(const Tensor& tensor, int64_t alignment) {
  require_layout(tensor.is_contiguous(), tensor, "must be contiguous");
  require_aligned(tensor, alignment);
}

}  // namespace gmg
