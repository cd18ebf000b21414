// Argument checks. Each error names the argument, what is needed and what came.
//
// A layout error waits until all other checks have passed. It therefore means that the call is
// otherwise right, and the Python wrappers answer it by copying and calling again.
#pragma once

#include <initializer_list>
#include <optional>
#include <sstream>
#include <stdexcept>

#include "common/tensor.h"

namespace gmg {

// The wrappers recognise a layout error by these words.
inline constexpr const char* kLayoutRefusal = "unsupported layout";

inline constexpr int kMaxExperts = 4096, kMaxTopK = 32;

// What vector loads and TMA need of an address.
inline constexpr int64_t kAlignment = 16;

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Its own type, so that the bindings can tell a refusal from a failure.
struct BadArgument : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

template <class... Parts>
void require(bool holds, const char* argument, const Parts&... parts) {
  if (!holds) [[unlikely]] {
    throw BadArgument(concat(argument, ": ", parts...));
  }
}

template <class... Parts>
void require_layout(bool holds, const Tensor& tensor, const Parts&... parts) {
  if (holds || !tensor.layout_refusal->empty()) return;
  *tensor.layout_refusal =
      concat(tensor.name, ": ", kLayoutRefusal, ": ", parts..., "; got shape ", tensor.sizes,
             " with strides ", tensor.strides, " at address ", tensor.data);
}

void require_dtype(const Tensor& tensor, std::initializer_list<DType> allowed);
// `form` spells the shape in words, such as "[E, N, K/2]".
void require_dim(const Tensor& tensor, int dim, const char* form);
void require_shape(const Tensor& tensor, Shape sizes, const char* form);
void require_shape(const Tensor& tensor, std::initializer_list<int64_t> sizes, const char* form);
// Returns a size that kernels index with 32 bits.
int require_int(int64_t size, const char* argument, const char* what);
int require_experts(int64_t count, const char* argument, const char* what = "experts");
// Returns the number of rows of a tensor [..., columns].
int require_rows(const Tensor& tensor, const char* form);
// The shape of `like`, but with `columns` in its last axis.
void require_shape_like(const Tensor& tensor, const Tensor& like, int64_t columns,
                        const char* form);
void require_float(const Tensor& tensor);  // BF16, FP16 or FP32
void require_aligned(const Tensor& tensor, int64_t bytes = kAlignment);
void require_contiguous(const Tensor& tensor, int64_t alignment = kAlignment);
inline void require_contiguous(const std::optional<Tensor>& tensor, int64_t alignment) {
  if (tensor) require_contiguous(*tensor, alignment);
}

// The bindings apply these two to every argument that a schema marks as written.
void require_apart(const Tensor& written, const Tensor& other);
// Each axis must step past all that the axes of smaller strides span, as in any slice of a tensor.
void require_distinct_elements(const Tensor& written);

}  // namespace gmg
