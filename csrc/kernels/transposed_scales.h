// The scales of quantised weights for a GEMM that sums over the weights' rows, as backward does.
//
// Such a GEMM needs a scale for each k and each few columns, row scale included. They are worked
// out beforehand, in 16 bits, in blocks that one copy brings with a stage of 128 rows by 256
// columns. A block has a line for each group of columns: 128 scales and, if the format may have
// zero points, 128 offsets. Of each 32, a lane finds its eight side by side.
#pragma once

#include "common/array.h"
#include "common/operand.h"
#include "common/plan.h"

namespace gmg {

struct ScaleBlocks {
  static constexpr int kRows = 128, kColumns = 256, kMaxBytes = 4096;
  int log_group, line_bytes, down, across;

  // Of the weights as that GEMM sees them: k runs over the stored rows.
  GMG_HOST_DEVICE explicit ScaleBlocks(const Operand& w)
      : log_group(w.spec.bits == 4 && w.scale_groups.log_values < 7 ? w.scale_groups.log_values
                                                                    : 7),
        line_bytes(2 * kRows << (w.spec.element == DType::kInt32)),
        down(ceil_div(uint32_t(w.k), kRows)),
        across(ceil_div(uint32_t(w.rows), kColumns)) {}

  GMG_HOST_DEVICE int lines() const { return kColumns >> log_group; }
  GMG_HOST_DEVICE int bytes() const { return lines() * line_bytes; }
  GMG_HOST_DEVICE int64_t offset(int64_t group, int column, int row) const {
    return ((group * across + column / kColumns) * down + row / kRows) * bytes();
  }
};

// For the experts from `first` on, but for idle ones.
struct ScaleTranspose {
  Operand weights;  // as they are stored
  ScaleBlocks blocks;
  int first, experts;
  const int* counts;
  Array out;
};
void add_scale_transpose(const ScaleTranspose& problem, Plan& plan);

}  // namespace gmg
