// GEMM for few rows an expert, where reading the weights is nearly all of the work:
//
//   out[row, :] = activation(x[row, :] * weight[e]^T + bias[e])   for the rows of each expert e
//
// An expert's rows are cut into groups, and a block takes one group and a range of weight rows.
#pragma once

#include "common/operand.h"
#include "common/row_load.h"
#include "kernels/activation.h"
#include "kernels/routing.h"

namespace gmg {

// A layer's routing as it arrives: logits to select from, or ids and weights. A slot is one of a
// token's top_k places, and has the number token * top_k + place.
//
// With `shared`, each token has one more slot, for the expert after the local ones. Those slots
// come after all others, in the order of the tokens, and have the weight 1 until they are summed.
struct SlotSource {
  RoutingRule rule;  // with ids and weights, only its top_k counts
  const float* logits = nullptr;
  Array ids, weights;
  Array expert_map;
  int map_size = -1;  // without a map
  int local_experts = 0, tokens = 0;
  bool shared = false;
  Array gate;  // the shared expert's, if the kernel for gate and up is to apply it to x

  GMG_HOST_DEVICE int routed_slots() const { return tokens * rule.top_k; }
  GMG_HOST_DEVICE int places() const { return rule.top_k + shared; }
};

// Group `index` of an expert whose `rows` rows start at `first`. Past the last, `rows` is 0.
struct alignas(16) Group {
  int expert, first, rows, index;
};

// Places among a layer's counters.
namespace counter {

inline constexpr int kNextTile = 0;  // of each GEMM, or each token of the single kernel
inline constexpr int kGroups = 2;    // how many the table holds
inline constexpr int kTiles = 8;  // for each group, by its first row: of gate and up, when stored
// With one token: how many slots have finished each range of output columns.
inline constexpr int kSums = kTiles + kMaxTopK;

}  // namespace counter

// A layer's routing as its kernels share it, in scratch memory.
struct SlotTable {
  int* expert;    // [slots]: the local expert, or -1 for an empty slot
  float* weight;  // [slots]
  int* sorted;    // [slots]: the slots in order of expert
  Group* groups;
  int* counters;  // they start at -1
  float* gates;   // [tokens]: the shared expert's weights, or null for ones
};

// Where a block learns its expert and rows.
enum class RowSource : int {
  kCounts,        // rows are sorted by expert; `counts` has each expert's number
  kPaddedCounts,  // each expert has `rows` rows, of which `counts` are real; all, if it is absent
  kTable,         // rows are slots, grouped in `table` by an earlier kernel
  kRouteToken,    // each block routes the tokens; in the portable kernel there is one
  kSumToken,      // one token, routed before: the last slot to finish also sums the slots
};

// Each line of a kernel's parameters costs a cache miss, so what both of a layer's GEMMs read comes
// first, and the routing last.
struct SkinnyGemm {
  Activation activation;
  DType dtype;  // of x
  Array bias;
  const uint8_t* x;
  Array out;
  int out_stride;                // elements
  bool weight_on_input = false;  // the slot's weight scales x, and not the layer's result
  bool accumulates = false;      // the layer's result is added to what `layer_out` holds
  Array layer_out;               // for kSumToken
  Operand weights;

  RowSource source;
  int rows = 0;              // in all; with kPaddedCounts, of each expert
  bool leaves_rest = false;  // rows that no count covers stay as they are, and are not zeroed
  bool batch_invariant = false;
  Array counts;
  SlotTable table{};
  Divisor slots_per_x_row;            // top_k where x holds tokens
  int first_shared_slot = INT32_MAX;  // likewise
  // Whether the kernel may start before the previous one ends, and what it may read by then.
  enum class Start : int { kInOrder, kPdl, kPdlKnowingRows } start = Start::kInOrder;
  SlotSource slots;  // for a layer

  // Whether Hopper's kernel and the single kernel can load the weights' rows.
  bool has_loadable_rows() const {
    const int unit = weights.spec.group_k() == 16 || weights.spec.has_float_scales() ? 8 : 16;
    return weights.has_aligned_lines(unit) && weights.row_bytes() % unit == 0;
  }
  bool has_ragged_rows() const {
    return !weights.has_aligned_lines() || weights.row_bytes() % 16 != 0;
  }

  RowLoad load() const {
    return {int64_t{rows} * (source == RowSource::kPaddedCounts ? weights.groups : 1),
            weights.groups, rows};
  }
};

struct SkinnySchedule;
struct SkinnyPair;

struct SkinnyKernel : Kernel {
  DType dtype;
  QuantSpec spec;
  bool k_major;
  void (*add)(const SkinnyKernel&, const SkinnyGemm&, const SkinnySchedule&, Plan&);
  // Only Hopper's persistent kernel, which serves layers with aligned weights, can run both GEMMs.
  void (*add_pair)(const SkinnyPair&, Plan&) = nullptr;

  bool persistent() const { return add_pair; }
  // Only the portable kernels for the fewest rows carry the code of kRouteToken and kSumToken.
  bool takes_one_token() const { return !persistent() && tokens == 8; }
};

}  // namespace gmg
