#include "common/tensor.h"

#include <ostream>

namespace gmg {
namespace {

struct DTypeFacts {
  DType dtype;
  const char* name;
  int64_t bytes;
};

constexpr DTypeFacts kDTypes[] = {
    {DType::kUInt8, "uint8", 1},         {DType::kBFloat16, "bfloat16", 2},
    {DType::kFloat32, "float32", 4},     {DType::kInt32, "int32", 4},
    {DType::kFloat16, "float16", 2},     {DType::kE4M3, "float8_e4m3fn", 1},
    {DType::kInt64, "int64", 8},         {DType::kInt8, "int8", 1},
    {DType::kInt16, "int16", 2},         {DType::kFloat64, "float64", 8},
    {DType::kBool, "bool", 1},           {DType::kE5M2, "float8_e5m2", 1},
    {DType::kE8M0, "float8_e8m0fnu", 1}, {DType::kE2M1x2, "float4_e2m1fn_x2", 1},
    {DType::kUInt16, "uint16", 2},       {DType::kUInt32, "uint32", 4},
    {DType::kUInt64, "uint64", 8},
};

DTypeFacts facts(DType dtype) {
  for (const DTypeFacts& known : kDTypes) {
    if (known.dtype == dtype) return known;
  }
  return {dtype, "another dtype", 1};
}

}  // namespace

int64_t size_of(DType dtype) { return facts(dtype).bytes; }

std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << facts(dtype).name; }

std::ostream& operator<<(std::ostream& stream, Device device) {
  if (device.type == Device::kCuda) return stream << "cuda:" << device.index;
  return stream << (device.type == Device::kCpu ? "cpu" : "another kind of device");
}

std::ostream& operator<<(std::ostream& stream, Shape shape) {
  stream << '[';
  for (size_t axis = 0; axis < shape.size(); ++axis) stream << (axis ? ", " : "") << shape[axis];
  return stream << ']';
}

int64_t Tensor::numel() const {
  int64_t count = 1;
  for (int64_t size : sizes) count *= size;
  return count;
}

int64_t Tensor::extent() const {
  if (numel() == 0) return 0;
  int64_t last = 0;
  for (int axis = 0; axis < dim(); ++axis) last += (sizes[axis] - 1) * strides[axis];
  return (last + 1) * size_of(dtype);
}

bool Tensor::is_contiguous(int first) const {
  int64_t packed = 1;
  for (int axis = dim() - 1; axis >= first; --axis) {
    if (sizes[axis] != 1 && strides[axis] != packed) return numel() == 0;
    packed *= sizes[axis];
  }
  return true;
}

}  // namespace gmg
