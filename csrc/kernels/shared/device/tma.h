// Descriptors for the tensor memory accelerator (TMA).
#pragma once

#include <cuda.h>

#include <cstdint>

namespace gmg {

// A stack of matrices of bytes. Strides and the address are multiples of 16.
struct ByteMatrices {
  const void* data;
  int64_t row_bytes, rows, count;
  int64_t row_stride, matrix_stride;
  bool reads_ahead = false;  // a load brings 256 bytes of each row into L2, not 128
};

// Loads boxes at (byte, row, matrix). Those that are 128 bytes wide get the 128-byte swizzle, and
// on request those of 64 bytes theirs. Whatever lies outside a matrix reads as zero.
CUtensorMap box_map(const ByteMatrices& source, int box_rows, int box_bytes = 128,
                    bool swizzles_64 = false);

}  // namespace gmg
