// The part of DLPack's C exchange API, version 1, through which torch shows a Python tensor's
// fields. A test compares this layout with the installed torch's header.
#pragma once

#include <cstdint>

namespace gmg::dlpack {

inline constexpr int32_t kCuda = 2;

struct View {
  void* data;
  int32_t device_type, device_index, dim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *sizes, *strides;  // the tensor's own
  uint64_t byte_offset;
};

struct Exchange {
  uint32_t major, minor;
  void *previous, *unused[3];
  int (*view)(void* python_object, View* out);  // zero on success; otherwise Python has an error
};

}  // namespace gmg::dlpack
