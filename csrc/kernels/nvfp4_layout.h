// Where NVFP4's swizzled scales lie.
//
// Scales come in atoms of 128 rows by 4 scales (64 of K). An atom is 32 lines of 16 bytes; a line
// holds the four scales of rows r, r + 32, r + 64 and r + 96. Atoms follow one another along K.
#pragma once

#include <cstdint>

#include "common/math.h"

namespace gmg::nvfp4 {

inline constexpr int kBlock = 16;  // values that share a scale
inline constexpr int kAtomRows = 128, kAtomK = 64, kAtomBytes = 512;

GMG_HOST_DEVICE constexpr int64_t swizzled_bytes(int64_t rows, int64_t k) {
  return ceil_div(rows, kAtomRows) * ceil_div(k, kAtomK) * kAtomBytes;
}

// Where a row's four scales start inside an atom.
GMG_HOST_DEVICE constexpr int offset_in_atom(unsigned row) {
  return row % 32 * 16 + row % kAtomRows / 32 * 4;
}

// Where the atom that holds a row's scales for K = 64 * atom onwards starts.
GMG_HOST_DEVICE constexpr int64_t atom_offset(unsigned row, int atom, int atoms_along_k) {
  return (int64_t{row / kAtomRows} * atoms_along_k + atom) * kAtomBytes;
}

GMG_HOST_DEVICE constexpr int64_t scale_offset(unsigned row, unsigned block, int atoms_along_k) {
  return atom_offset(row, block / 4, atoms_along_k) + offset_in_atom(row) + block % 4;
}

}  // namespace gmg::nvfp4
