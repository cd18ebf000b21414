// The MoE layer, and the small kernels between its two GEMMs.
#pragma once

#include "core/expert_gemm.h"

namespace gmg {

struct LayerProblem {
  RouterProblem router;  // without experts where ids and weights are given
  ExpertGemm up, down;   // their `slots` and `table` agree
  // Where the GEMMs' inputs are rounded through FP8: x into this buffer, the intermediate in place.
  void* rounded_x;
  bool rounds_intermediate;
  Array out;
};

// Fills `table`, with `groups` groups of at most `group_rows` rows.
void launch_grouping(const SlotSource& slots, const SlotTable& table, int group_rows, int groups,
                     bool early, const Stream& stream);

// out[token, :] = the weighted sum of the token's slots in `down`'s result, in their order.
void launch_combine(const ExpertGemm& down, Array out, const Stream& stream);

}  // namespace gmg
