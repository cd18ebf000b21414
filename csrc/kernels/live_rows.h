// The rows that count in a masked layout, for kernels that go over rows.
#pragma once

#include <algorithm>

#include "common/array.h"
#include "common/plan.h"

namespace gmg {

// Each group has room for the problem's rows, of which its first `counts[group]` count. By default
// there is one group, and all do.
struct LiveRows {
  Array counts;
  int groups = 1;

  // A grid whose y is the group, where `blocks` would cover a group's room. Blocks step over their
  // group's live rows, so that unused room costs no time.
  Blocks grid(int64_t blocks, const GpuSpec& gpu) const {
    return {counts.data ? std::min<int64_t>(blocks, std::max(16 * gpu.sms / groups, 8)) : blocks,
            groups};
  }
};

}  // namespace gmg
