// The MoE layer, and the small kernels between its two GEMMs.
#pragma once

#include "kernels/adapter.h"

namespace gmg {

struct SharedExpert {
  Operand w13, w2;
  Array gate;
  void* preactivation;
  const char* unaligned;  // as in LayerProblem
};

struct LayerProblem {
  RouterProblem router;  // without experts where ids and weights are given
  SkinnyGemm up, down;   // their `slots` and `table` agree
  // The input, of 16 bits or in FP8. A masked layout has a group for each expert, and no routing.
  Operand x;
  LiveRows live;
  std::optional<SharedExpert> shared;
  Adapter up_adapter, down_adapter;
  std::optional<bool> quantizes;  // the activations; absent for the faster with FP8 weights
  bool masked, batch_invariant;
  // The name of a weight that prefill cannot take, though it could take a copy. Else null.
  const char* unaligned;
  Array out;
  // For the backward pass, or null. The second is [slots, both ranks]: x and h, projected.
  void *preactivation, *projections;

  // A batch runs in chunks, each a problem of its own. `batch` has the tokens of all.
  int batch, chunk;
  bool prefill;      // the path
  bool quantizes_x;  // prefill multiplies FP8 in the first GEMM
  bool quantizes_h;  // and in the second
  bool unfused;      // prefill adds the adapters' terms in steps of their own
  void* workspace;
  int64_t workspace_bytes;  // negative where the plan is to get its own

  // Whether a GEMM that multiplies 16-bit activations must round them through FP8.
  bool rounds(const Operand& w) const { return quantizes == true && w.spec.takes_quantized_x(); }
  int ranks() const { return up_adapter.rank() + down_adapter.rank(); }
  // That of the input of w13's adapter, or of w2's.
  RowView projection(bool second) const {
    return {static_cast<uint16_t*>(projections) + second * up_adapter.rank(), ranks()};
  }
  int rank() const { return std::max(up_adapter.rank(), down_adapter.rank()); }
  bool quantizes_input() const { return rounds(up.weights) && !x.spec.is_quantized(); }
  // The shared expert's, where its slots are among this problem's.
  Array gate() const { return up.slots.shared ? shared->gate : Array(); }
  int slots() const { return up.slots.tokens * up.slots.places(); }

  // The batch's mean over all routed experts, on this GPU or not. A masked layout serves decoding,
  // and its counts are unknown. So it takes the rows that its kernels multiply at no extra cost.
  int64_t rows_of_expert() const {
    const SlotSource& slots = up.slots;
    if (masked)
      return std::min(x.rows, quantizes_x ? 128 : up.weights.spec.is_quantized() ? 32 : 64);
    if (slots.rule.top_k == 0) return batch;
    return int64_t{batch} * slots.rule.top_k / std::max({slots.map_size, slots.local_experts, 1});
  }
  // The slots that are likely not to be empty.
  int expected_rows() const {
    const SlotSource& slots = up.slots;
    if (masked) return rows_of_expert() * x.groups;
    const int64_t local = int64_t{slots.routed_slots()} * slots.local_experts /
                          std::max({slots.map_size, slots.local_experts, 1});
    return std::max<int64_t>(local + slots.shared * slots.tokens, 1);
  }
};

// The most tokens that each path takes at once. They bound the workspace.
inline constexpr int kDecodeChunk = 1024, kPrefillChunk = 32768;

// Measured: the skinny GEMMs are bound by mma.sync from about this many rows, and their sort and
// their sums in FP32 grow dear with the slots, the more so if the routing is skewed. 4 bits gain
// sooner, and sooner still with faster memory, which their skinny GEMM cannot use.
inline bool outgrows_skinny_gemms(const LayerProblem& p, const GpuSpec& gpu) {
  const bool four_bits = p.up.weights.spec.bits == 4;
  if (!gpu.hopper) return p.rows_of_expert() >= (four_bits ? 24 : 16) || p.batch > kDecodeChunk;
  const int slots = p.up.slots.routed_slots();
  if (!four_bits) return p.rows_of_expert() >= 17 || slots >= 2048;
  const double speed = std::max(gpu.memory_speed, 1.);
  return p.rows_of_expert() * speed >= 9 || slots * speed >= 1792;
}

// Fills `table`, with `groups` groups of at most `group_rows` rows.
void add_grouping(const SlotSource& slots, const SlotTable& table, int group_rows, int groups,
                  bool pdl, Plan& plan);

// out[token, :] = the weighted sum of the token's slots in `down`'s result, in their order.
void add_combine(const SkinnyGemm& down, Array out, Plan& plan);

}  // namespace gmg
