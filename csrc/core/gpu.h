// What the planner knows of a GPU, and where a kernel is launched.
#pragma once

#include <string>

struct CUstream_st;

namespace gmg {

struct Gpu {
  std::string name;
  int capability = 0;  // 90 for an H100
  int sms = 0;
};

struct Stream {
  const Gpu& gpu;
  int device;
  CUstream_st* handle;
};

}  // namespace gmg
