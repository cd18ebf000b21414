#include "common/check.h"

#include <algorithm>
#include <vector>

namespace gmg {

void require_dtype(const Tensor& tensor, std::initializer_list<DType> allowed) {
  if (std::ranges::find(allowed, tensor.dtype) != allowed.end()) return;
  std::string names;
  for (const DType& dtype : allowed) {
    if (&dtype == std::ranges::find(allowed, dtype))
      names += concat(names.empty() ? "" : " or ", dtype);
  }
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
  // Under half of the range, so that neither doubling nor rounding up to a tile overflows.
  constexpr int64_t kLimit = 1'000'000'000;
  require(size <= kLimit, argument, what, " must be at most ", kLimit, "; got ", size);
  return static_cast<int>(size);
}

int require_experts(int64_t count, const char* argument, const char* what) {
  require(count <= kMaxExperts, argument, "at most ", kMaxExperts, " ", what,
          " are supported; got ", count);
  return static_cast<int>(count);
}

int require_rows(const Tensor& tensor, const char* form) {
  require(tensor.dim() > 0, tensor.name, "shape must be ", form, "; got ", tensor.sizes);
  int64_t rows = 1;
  for (int axis = 0; axis + 1 < tensor.dim(); ++axis) rows *= tensor.size(axis);
  return require_int(rows, tensor.name, "the number of rows");
}

void require_shape_like(const Tensor& tensor, const Tensor& like, int64_t columns,
                        const char* form) {
  const size_t leading = like.dim() - 1;
  if (tensor.dim() == like.dim() && tensor.size(-1) == columns &&
      std::ranges::equal(tensor.sizes.first(leading), like.sizes.first(leading))) {
    return;
  }
  std::vector<int64_t> sizes(like.sizes.begin(), like.sizes.end());
  sizes.back() = columns;
  require_shape(tensor, Shape(sizes), form);
}

void require_float(const Tensor& tensor) {
  require_dtype(tensor, {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
}

void require_apart(const Tensor& written, const Tensor& other) {
  if (!written.data || !other.data) return;  // empty, or on the meta device
  const auto begin = reinterpret_cast<uintptr_t>(written.data),
             start = reinterpret_cast<uintptr_t>(other.data);
  require(std::max(begin, start) >= std::min(begin + written.extent(), start + other.extent()),
          written.name, "must not share memory with another argument; it overlaps ", other.name);
}

void require_distinct_elements(const Tensor& written) {
  if (written.is_contiguous()) return;
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (int axis = 0; axis < written.dim(); ++axis) {
    if (written.size(axis) > 1) axes.emplace_back(written.stride(axis), written.size(axis));
  }
  std::ranges::sort(axes);
  int64_t last = 0;
  for (const auto& [stride, size] : axes) {
    require(stride > last, written.name, "elements must not share memory; got shape ",
            written.sizes, " with strides ", written.strides);
    last += (size - 1) * stride;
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
