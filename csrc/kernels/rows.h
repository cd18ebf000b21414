// A layer's slots as rows that are sorted by expert, and the kernels that work on whole rows.
//
// On Hopper all of these but the sort use PDL, so they must follow a kernel of ours.
#pragma once

#include "kernels/live_rows.h"
#include "kernels/skinny_gemm.h"

namespace gmg {

// Empty slots have no row. Within an expert, rows are in the order of their slots.
struct SortedRows {
  int *counts, *ends;       // [experts]
  int* token;               // [rows]
  float* weight;            // [rows]
  int* row;                 // [slots]; -1 for an empty one
  int* section_counts;      // [sections of kSortSection slots, experts]: the sort's scratch
  int* counters = nullptr;  // for later kernels; the sort clears them
  int counter_count = 0;
};

// Rows of 16-bit values in that order.
struct RowView {
  const void* data;
  int64_t stride;         // elements
  const int* token;       // for each row, its index in memory; null for the row's own number
  bool permuted = false;  // see kernels/shared/formats/fragment.cuh

  void* values() const { return const_cast<void*>(data); }  // of scratch memory, to write
  bool is_aligned(int width) const {
    return (reinterpret_cast<uintptr_t>(data) / 2 | stride | width) % 8 == 0;
  }
};

inline constexpr int kSortSection = 4096;

// Whether the sort takes them in one block, which can also select from logits.
inline bool are_few(const SlotSource& slots) {
  return slots.tokens <= 8 && slots.tokens * slots.rule.selection_bytes() <= 64 << 10;
}

// `slots` has ids and weights, unless they are few.
void add_sort(const SlotSource& slots, const SortedRows& rows, bool pdl, Plan& plan);

// Clears those counters where there is no sort. The next kernel may use PDL.
void add_zeros(int* counters, int count, Plan& plan);

// out[row, :] = x[token[row], :] for the rows below `*end`, in 16 bits. `rows` is the most.
struct RowGather {
  const void* x;
  void* out;
  const int *token, *end;
  int rows, k;
  int64_t out_stride;
};
void add_gather(const RowGather& problem, Plan& plan);

// Copies a layer's input, which may be in FP8, to rows of 16 bits.
struct RowCopy {
  Operand x;
  LiveRows live;
  Array out;
  // See kernels/shared/formats/fragment.cuh. Rows are then padded with zeros to a multiple of 32.
  bool permutes;
  bool beside;  // it runs beside the previous kernel, on which it must not depend
};
void add_copy(const RowCopy& problem, Plan& plan);

// out[token] = sigmoid(x[token, :] * gate)
struct SharedGates {
  Operand x;
  DType dtype;  // of x, or of the layer where x is in FP8
  Array gate;
  float* out;
  bool beside;
};
void add_gates(const SharedGates& problem, Plan& plan);

// How far the GEMM that writes y has come, where the combine runs beside it.
struct Stripes {
  const int* stored;  // for each stripe: its rows, summed over its tiles along n; null for none
  const int* rows;    // in all
  int columns, tile_columns;
};

// out[token, :] = the sum of weight[row] * y[row, :] over the token's slots, in their order. It
// leaves y undefined.
struct RowCombine {
  const void* y;  // of out's dtype; the stride is a multiple of 8
  int64_t y_stride;
  const int* row;
  const float* weight;  // null for ones
  int tokens, top_k, n;
  Array out;
  // At most one of these adds a last term: the token's shared slot, or what `out` holds.
  bool shared = false, accumulates = false;
  const float* gates = nullptr;    // for the shared slots; null for ones
  bool sparse = false;             // most tokens have at most two slots that are not empty
  const uint8_t* spent = nullptr;  // scratch memory from here up to y becomes undefined too
  Stripes stripes{};
  int log_parts = 0, part_rows = 0;  // a slot has a row in each part of y; see KParts

  GMG_HOST_DEVICE int terms() const { return top_k << log_parts; }
};
void add_combine(const RowCombine& problem, Plan& plan);

// out[group, :] = the sum of weight[row] * x[token[row], :] over the group's rows.
struct RowSums {
  Array x;
  int64_t x_stride;
  const int* token;     // null for the row itself
  const float* weight;  // null for ones
  const int* ends;      // null for one group of `rows`
  int groups, rows, n;
  Array out;
};
void add_sums(const RowSums& problem, Plan& plan);

}  // namespace gmg
