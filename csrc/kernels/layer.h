// The MoE layer, and the small kernels between its two GEMMs.
#pragma once

#include "kernels/skinny_gemm.h"

namespace gmg {

struct LayerProblem {
  RouterProblem router;           // without experts where ids and weights are given
  SkinnyGemm up, down;            // their `slots` and `table` agree
  std::optional<bool> quantizes;  // the activations of FP8 weights; absent for the faster
  Array out;
  void* preactivation;  // for the backward pass, or null

  // A batch runs in chunks, each a problem of its own. `batch` has the tokens of all.
  int batch, chunk;
  bool prefill, in_fp8;  // the path, and whether that for many tokens multiplies in FP8
  void* workspace;
  void* rounded_x;  // within that, for few tokens

  // Whether a GEMM that does not multiply in FP8 must round its input through it.
  bool rounds(const Weights& w) const {
    return quantizes == true && w.format == WeightFormat::kFp8;
  }
};

// Fills `table`, with `groups` groups of at most `group_rows` rows.
void launch_grouping(const SlotSource& slots, const SlotTable& table, int group_rows, int groups,
                     bool pdl, const Stream& stream);

// out[token, :] = the weighted sum of the token's slots in `down`'s result, in their order.
void launch_combine(const SkinnyGemm& down, Array out, const Stream& stream);

}  // namespace gmg
