// A layer's slots as rows that are sorted by expert, and the kernels that work on whole rows.
//
// On Hopper all of these but the sort start early, so they must follow a kernel of ours.
#pragma once

#include "kernels/skinny_gemm.h"

namespace gmg {

// Empty slots have no row. Within an expert, rows are in the order of their slots.
struct SortedRows {
  int *counts, *ends;    // [experts]
  int* token;            // [rows]
  float* weight;         // [rows]
  int* row;              // [slots]; -1 for an empty one
  int* section_counts;   // [sections of kSortSection slots, experts]: the sort's scratch
  int* zeros = nullptr;  // [1 + experts], if a later kernel wants counters
};

inline constexpr int kSortSection = 4096;

// `slots` has ids and weights.
void launch_sort(const SlotSource& slots, const SortedRows& rows, bool pdl, const Stream& stream);

// out[row, :] = x[token[row], :] for the rows below `*end`, in 16 bits. `rows` is the most.
struct RowGather {
  const void* x;
  void* out;
  const int *token, *end;
  int rows, k;
  int64_t out_stride;
};
void launch_gather(const RowGather& problem, const Stream& stream);

// Puts each run of 32 values of 16 bits in the order that dequantised weights have; see
// kernels/shared/formats/fragment.cuh. It runs beside the previous kernel, on which it must not
// depend.
void launch_k_permute(const void* x, void* out, int64_t runs, const Stream& stream);

// out[token, :] = the sum of weight[row] * y[row, :] over the token's slots, in their order.
struct RowCombine {
  const void* y;  // of out's dtype; the stride is a multiple of 8
  int64_t y_stride;
  const int* row;
  const float* weight;  // null for ones
  int tokens, top_k, n;
  Array out;
};
void launch_combine(const RowCombine& problem, const Stream& stream);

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
void launch_sums(const RowSums& problem, const Stream& stream);

}  // namespace gmg
