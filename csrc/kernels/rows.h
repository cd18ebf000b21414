// A layer's slots as rows that are sorted by expert, and the kernels that work on whole rows.
//
// On Hopper all of these but the sort use PDL, so they must follow a kernel of ours.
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
void add_sort(const SlotSource& slots, const SortedRows& rows, bool pdl, Plan& plan);

// out[row, :] = x[token[row], :] for the rows below `*end`, in 16 bits. `rows` is the most.
struct RowGather {
  const void* x;
  void* out;
  const int *token, *end;
  int rows, k;
  int64_t out_stride;
};
void add_gather(const RowGather& problem, Plan& plan);

// K-permutes `chunks` times 32 values of 16 bits; see
// kernels/shared/formats/fragment.cuh. It runs beside the previous kernel, on which it must not
// depend.
void add_k_permute(const void* x, void* out, int64_t chunks, Plan& plan);

// out[token, :] = the sum of weight[row] * y[row, :] over the token's slots, in their order.
struct RowCombine {
  const void* y;  // of out's dtype; the stride is a multiple of 8
  int64_t y_stride;
  const int* row;
  const float* weight;  // null for ones
  int tokens, top_k, n;
  Array out;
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
