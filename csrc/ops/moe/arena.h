// Lays out a caller's scratch memory.
#pragma once

#include "common/math.h"

namespace gmg {

// Hands out pieces, each at a multiple of 128 bytes from its start. Without memory it only counts.
class Arena {
 public:
  explicit Arena(void* memory = nullptr) : start_(reinterpret_cast<uintptr_t>(memory)) {}

  template <class T>
  T* take(int64_t count) {
    const int64_t offset = used_;
    used_ = round_up(used_ + count * static_cast<int64_t>(sizeof(T)), 128);
    return reinterpret_cast<T*>(start_ + offset);
  }

  int64_t used() const { return used_; }

 private:
  uintptr_t start_;
  int64_t used_ = 0;
};

}  // namespace gmg
