// The few things that the host asks of CUDA.
#pragma once

#include <cuda.h>

#include "common/plan.h"

namespace gmg {

struct Stream {
  int device;
  uint64_t context;  // the id of the current CUDA context
  CUstream handle;
};

// The id of the caller's context, which may be a green one. A new thread has none yet, and gets the
// device's primary context.
uint64_t current_context(int device);

void run(const Plan& plan, const Stream& stream);

// A stack of matrices of bytes. Strides and the address are multiples of 16.
struct ByteMatrices {
  const void* data;
  int64_t row_bytes, rows, count;
  int64_t row_stride, matrix_stride;
  int l2_promotion = 128;  // a load brings whole blocks of so many bytes into L2: 64, 128 or 256
};

// A TMA descriptor that loads boxes at (byte, row, matrix). Those that are 128 bytes wide get the
// 128-byte swizzle, and on request those of 64 bytes theirs. Whatever lies outside a matrix reads
// as zero.
CUtensorMap box_map(const Plan& plan, const ByteMatrices& source, int box_rows, int box_bytes = 128,
                    bool swizzles_64 = false);

}  // namespace gmg
