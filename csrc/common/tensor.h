// A view of an operator's tensor argument that owns nothing and knows no framework.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <span>
#include <string>

namespace gmg {

// The numbers are PyTorch's, which its serialised files fix for good.
enum class DType : int32_t {
  kUInt8 = 0,
  kInt8 = 1,
  kInt16 = 2,
  kInt32 = 3,
  kInt64 = 4,
  kFloat16 = 5,
  kFloat32 = 6,
  kFloat64 = 7,
  kBool = 11,
  kBFloat16 = 15,
  kE5M2 = 23,
  kE4M3 = 24,
  kUInt16 = 27,
  kUInt32 = 28,
  kUInt64 = 29,
  kE8M0 = 44,
  kE2M1x2 = 45,
};

struct Device {
  static constexpr int32_t kCpu = 0, kCuda = 1;
  int32_t type = kCpu, index = -1;
  bool operator==(const Device&) const = default;
};

struct Shape : std::span<const int64_t> {
  using std::span<const int64_t>::span;
};

int64_t size_of(DType dtype);
std::ostream& operator<<(std::ostream& stream, DType dtype);
std::ostream& operator<<(std::ostream& stream, Device device);
std::ostream& operator<<(std::ostream& stream, Shape shape);

struct Tensor {
  const char* name = "";  // of the argument, for errors
  void* data = nullptr;
  DType dtype = DType::kUInt8;
  Device device;
  Shape sizes, strides;
  std::string* layout_refusal = nullptr;  // the call's; see common/check.h

  int dim() const { return static_cast<int>(sizes.size()); }
  // A negative axis counts from the end.
  int64_t size(int axis) const { return sizes[axis < 0 ? axis + dim() : axis]; }
  int64_t stride(int axis) const { return strides[axis < 0 ? axis + dim() : axis]; }
  int64_t numel() const;
  // Bytes from the start of the first element to the end of the last.
  int64_t extent() const;
  // Whether the axes from `first` on are packed in row-major order.
  bool is_contiguous(int first = 0) const;
  bool is_contiguous_along(int axis) const {
    return size(axis) == 1 || stride(axis) == 1 || numel() == 0;
  }
  bool is_aligned(int64_t bytes) const { return reinterpret_cast<uintptr_t>(data) % bytes == 0; }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

}  // namespace gmg
