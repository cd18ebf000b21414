// Kernels that gather or add up whole rows, at the speed of memory.

#include "kernels/rows.h"
#include "kernels/shared/device/array.cuh"
#include "kernels/shared/device/discard.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/device/vector.cuh"

namespace gmg {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;

// A warp for each row.
__global__ void __launch_bounds__(kThreads) gather_rows(const RowGather p) {
  using Values = Vector<__half>;
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  launch_dependents();
  grid_dependency_wait();
  if (row >= *p.end) return;
  const __half* from = static_cast<const __half*>(p.x) + int64_t{p.token[row]} * p.k;
  __half* to = static_cast<__half*>(p.out) + row * p.out_stride;
  for (int first = threadIdx.x % 32 * kVector; first < p.k; first += 4 * 32 * kVector) {
    Values values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (const int at = first + i * 32 * kVector; at < p.k)
        values[i] = Values::read(from + at, p.k - at);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (const int at = first + i * 32 * kVector; at < p.k) values[i].write(to + at, p.k - at);
    }
  }
}

// What a combine drops from L2: y's rows, and so many lines before y.
struct Discards {
  bool rows;
  uint32_t lines;
};

// Of a large y, too little is still in L2.
Discards discards_of(const RowCombine& p) {
  constexpr int64_t kMaxBytes = 64 << 20;
  if (!has_whole_lines(p.y, 2 * (p.y_stride | p.n)) ||
      2 * int64_t{p.n} * p.tokens * p.top_k > kMaxBytes)
    return {};
  const int64_t spent = p.spent ? static_cast<const uint8_t*>(p.y) - p.spent : 0;
  return {true, uint32_t(std::min(spent, kMaxBytes / 2) / kL2LineBytes)};
}

// A thread takes `Chunks` vectors of a token's columns, and has loads for eight in flight.
template <class T, int Chunks, bool Extra>
__global__ void __launch_bounds__(kThreads, Chunks == 1 ? 6 : 0)
    combine_rows(const RowCombine p, int parts, Discards discards) {
  constexpr int kSlots = 8 / Chunks;
  const int lane = threadIdx.x % 32, token = blockIdx.x / parts, step = blockDim.x * kVector;
  const int column = (blockIdx.x - token * parts) * Chunks * step + threadIdx.x * kVector;
  const auto read = [&](int64_t row, int at) {
    return bit_cast<Vector<T>>(
        __ldcs(reinterpret_cast<const uint4*>(static_cast<const T*>(p.y) + row * p.y_stride + at)));
  };
  launch_dependents();
  grid_dependency_wait();
  const int own = lane < p.top_k ? p.row[token * p.top_k + lane] : -1;
  const float weight = own < 0 ? 0.f : p.weight ? p.weight[own] : 1.f;
  T* const out = static_cast<T*>(p.out.data) + int64_t{token} * p.n + column;
  Vector<T> last{};
  float gate = 1.f, total[Chunks][kVector] = {};
  if (Extra && column < p.n) {
    if (p.gates) gate = p.gates[token];
    last = p.shared ? read(p.row[p.tokens * p.top_k + token], column)
                    : Vector<T>::read(out, p.n - column);
  }
  // With several chunks, the loop passes over empty slots.
  uint32_t live = __ballot_sync(~0u, own >= 0);
#pragma unroll 1
  for (int first = 0; Chunks > 1 ? live != 0 : first < p.top_k; first += kSlots) {
    Words<4> terms[kSlots][Chunks] = {};
    float factors[kSlots];
#pragma unroll
    for (int i = 0; i < kSlots; ++i, live &= live - 1) {
      const int place = Chunks > 1 ? __ffs(live) - 1 : first + i,
                row = __shfl_sync(~0u, own, place);
      if (Chunks > 1) factors[i] = live ? __shfl_sync(~0u, weight, place) : 0.f;
#pragma unroll
      for (int c = 0; c < Chunks; ++c) {
        if ((Chunks > 1 ? place : row) >= 0 && column + c * step < p.n)
          terms[i][c] = bit_cast<Words<4>>(read(row, column + c * step));
      }
    }
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      const float factor = Chunks > 1 ? factors[i] : __shfl_sync(~0u, weight, first + i);
#pragma unroll
      for (int j = 0; j < Chunks * kVector; ++j)
        total[j / kVector][j % kVector] +=
            factor * bit_cast<Vector<T>>(terms[i][j / kVector])[j % kVector];
    }
  }
  // The rounding gives a shared expert the same bits, whether it joined the others or ran apart.
#pragma unroll
  for (int j = 0; j < kVector && Extra; ++j) total[0][j] += float(T(gate * last[j]));
#pragma unroll
  for (int c = 0; c < Chunks; ++c)
    Vector<T>::rounded(total[c]).write(out + c * step, p.n - column - c * step);
  if (Chunks > 1 || !discards.rows) return;
  // Eight lanes have read the same line of each slot.
  __syncwarp();
#pragma unroll 1
  for (int first = 0; first < p.top_k; first += 8) {
    const int64_t row = __shfl_sync(~0u, own, first + lane % 8);
    if (row >= 0 && column < p.n)
      discard_line(static_cast<const T*>(p.y) + row * p.y_stride + column - lane % 8 * kVector);
  }
#pragma unroll 1
  for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < discards.lines;
       i += gridDim.x * blockDim.x)
    discard_line(static_cast<const uint8_t*>(p.y) - (i + 1) * kL2LineBytes);
}

// A block for each 64 columns of a group. Eight lanes share a row.
constexpr int kSumThreads = 512, kSumColumns = 8 * kVector, kSumRows = kSumThreads / 8;

template <class T>
__global__ void __launch_bounds__(kSumThreads) sum_rows(const RowSums p) {
  __shared__ float partial[kSumRows][kSumColumns];
  const int group = blockIdx.y, first = blockIdx.x * kSumColumns, own = threadIdx.x % 8 * kVector;
  launch_dependents();
  grid_dependency_wait();
  const int begin = p.ends && group > 0 ? p.ends[group - 1] : 0,
            end = p.ends ? p.ends[group] : p.rows;
  float total[kVector] = {};
#pragma unroll 2
  for (int64_t row = int64_t{begin} + threadIdx.x / 8; row < end; row += kSumRows) {
    const T* from = static_cast<const T*>(p.x.data) + (p.token ? p.token[row] : row) * p.x_stride;
    const auto values = Vector<T>::read(from + first + own, p.n - first - own);
    const float weight = p.weight ? p.weight[row] : 1.f;
#pragma unroll
    for (int i = 0; i < kVector; ++i) total[i] += weight * values[i];
  }
#pragma unroll
  for (int i = 0; i < kVector; ++i) partial[threadIdx.x / 8][own + i] = total[i];
  __syncthreads();
  if (threadIdx.x >= min(kSumColumns, p.n - first)) return;
  float sum = 0.f;
  for (const auto& row : partial) sum += row[threadIdx.x];
  write_float(p.out, int64_t{group} * p.n + first + threadIdx.x, sum);
}

}  // namespace

void add_gather(const RowGather& p, Plan& plan) {
  if (p.rows == 0 || p.k == 0) return;
  plan.add("gather_rows", gather_rows,
           {.blocks = ceil_div(unsigned(p.rows), kWarps), .threads = kThreads, .pdl = true}, p);
}

void add_combine(const RowCombine& p, Plan& plan) {
  if (p.tokens == 0 || p.n == 0) return;
  const bool extra = p.shared || p.accumulates, sparse = p.sparse && !extra;
  const int warps = ceil_div(p.n, 32 * kVector * (sparse ? 4 : 1)), parts = ceil_div(warps, kWarps);
  const Grid grid{.blocks = p.tokens * parts,
                  .threads = 32 * ceil_div(warps, parts),
                  .shared_bytes = spreading_bytes(p.tokens * parts, plan.gpu),
                  .pdl = true};
  with_16_bit_type(p.out.dtype, [&]<class T>() {
    plan.add("combine_rows",
             extra    ? combine_rows<T, 1, true>
             : sparse ? combine_rows<T, 4, false>
                      : combine_rows<T, 1, false>,
             grid, p, parts, discards_of(p));
  });
}

void add_sums(const RowSums& p, Plan& plan) {
  if (p.groups == 0 || p.n == 0) return;
  const Grid grid{
      .blocks = Blocks(ceil_div(p.n, kSumColumns), p.groups), .threads = kSumThreads, .pdl = true};
  with_float_type(p.x.dtype, [&]<class T>() { plan.add("sum_rows", sum_rows<T>, grid, p); });
}

}  // namespace gmg
