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
  bool prefill, quantizes_x;  // the path, and whether prefill multiplies quantised activations
  void* workspace;
  int64_t workspace_bytes;  // negative where the plan is to get its own

  void* rounded_x;  // within that, for decode

  // Whether a GEMM that multiplies 16-bit activations must round them through FP8.
  bool rounds(const Operand& w) const { return quantizes == true && w.spec.takes_quantized_x(); }
  int slots() const { return up.slots.tokens * up.slots.rule.top_k; }
  // The batch's mean over all experts, on this GPU or not.
  int64_t rows_of_expert() const {
    return int64_t{batch} * up.slots.rule.top_k /
           std::max({up.slots.map_size, up.slots.local_experts, 1});
  }
};

// The most tokens that each path takes at once. They bound the workspace.
inline constexpr int kDecodeChunk = 1024, kPrefillChunk = 32768;

// Measured: the skinny GEMMs are bound by mma.sync from about this many rows, and their sort and
// their sums in FP32 grow dear with the slots. 4 bits gain sooner where TMA can load the scales.
inline bool outgrows_skinny_gemms(const LayerProblem& p, const GpuSpec& gpu) {
  const Operand& w = p.up.weights;
  if (!gpu.hopper)
    return p.rows_of_expert() >= (w.spec.bits == 4 ? 24 : 16) || p.batch > kDecodeChunk;
  const bool boxes = w.has_aligned_scales();
  return p.rows_of_expert() >= (boxes ? 12 : 17) || p.slots() >= (boxes ? 2048 : 2560);
}

// Fills `table`, with `groups` groups of at most `group_rows` rows.
void add_grouping(const SlotSource& slots, const SlotTable& table, int group_rows, int groups,
                  bool pdl, Plan& plan);

// out[token, :] = the weighted sum of the token's slots in `down`'s result, in their order.
void add_combine(const SkinnyGemm& down, Array out, Plan& plan);

}  // namespace gmg
