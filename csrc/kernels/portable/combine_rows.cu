// Sums each token's slots out of the sorted rows, in their order.

#include "kernels/gemm.h"
#include "kernels/rows.h"
#include "kernels/shared/device/array.cuh"
#include "kernels/shared/device/l2_lines.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/device/sync.cuh"
#include "kernels/shared/device/vector.cuh"

namespace gmg {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32, kWarpColumns = 32 * kVector;

// What a combine drops from L2: y's rows, and so many lines before y.
struct Discards {
  bool rows;
  uint32_t lines;
};

// Of a large y, too little is still in L2.
Discards discards_of(const RowCombine& p) {
  constexpr int64_t kMaxBytes = 64 << 20;
  if (!has_whole_lines(p.y, 2 * (p.y_stride | p.n))) return {};
  if (p.stripes.stored) return {true};
  if (2 * int64_t{p.n} * p.tokens * p.terms() > kMaxBytes) return {};
  const int64_t spent = p.spent ? static_cast<const uint8_t*>(p.y) - p.spent : 0;
  return {true, uint32_t(std::min(spent, kMaxBytes / 2) / kL2LineBytes)};
}

// A token's slot, or part of one, with the lane's number.
struct Slot {
  int row = -1;
  float weight = 0.f;
};

__device__ __forceinline__ Slot slot_of(const RowCombine& p, int token, bool exists = true) {
  const int lane = threadIdx.x % 32, place = lane >> p.log_parts,
            row = exists && place < p.top_k ? p.row[token * p.top_k + place] : -1;
  if (row < 0) return {};
  return {row + (lane - (place << p.log_parts)) * p.part_rows, p.weight ? p.weight[row] : 1.f};
}

// A warp's share of a token. With `Extra`, the sum has a last term; see RowCombine.
template <class T, bool Extra>
struct TokenSum {
  const RowCombine& p;
  const int token;
  const Slot own;

  __device__ __forceinline__ Vector<T> read(int64_t row, int at) const {
    return bit_cast<Vector<T>>(
        __ldcs(reinterpret_cast<const uint4*>(static_cast<const T*>(p.y) + row * p.y_stride + at)));
  }

  // A thread takes `Chunks` vectors, `step` columns apart, and has loads for eight in flight.
  template <int Chunks>
  __device__ __forceinline__ void write(int column, int step = 0) const {
    constexpr int kSlots = 8 / Chunks;
    T* const out = static_cast<T*>(p.out.data) + int64_t{token} * p.n + column;
    Vector<T> last{};
    float gate = 1.f, total[Chunks][kVector] = {};
    if (Extra && column < p.n) {
      if (p.gates) gate = p.gates[token];
      last = p.shared ? read(p.row[p.tokens * p.top_k + token], column)
                      : Vector<T>::read(out, p.n - column);
    }
    // With several chunks, the loop passes over empty slots.
    uint32_t live = __ballot_sync(~0u, own.row >= 0);
#pragma unroll 1
    for (int first = 0; Chunks > 1 ? live != 0 : first < p.terms(); first += kSlots) {
      Words<4> terms[kSlots][Chunks] = {};
      float factors[kSlots];
#pragma unroll
      for (int i = 0; i < kSlots; ++i, live &= live - 1) {
        const int place = Chunks > 1 ? __ffs(live) - 1 : first + i,
                  row = __shfl_sync(~0u, own.row, place);
        if (Chunks > 1) factors[i] = live ? __shfl_sync(~0u, own.weight, place) : 0.f;
#pragma unroll
        for (int c = 0; c < Chunks; ++c) {
          if ((Chunks > 1 ? place : row) >= 0 && column + c * step < p.n)
            terms[i][c] = bit_cast<Words<4>>(read(row, column + c * step));
        }
      }
#pragma unroll
      for (int i = 0; i < kSlots; ++i) {
        const float factor = Chunks > 1 ? factors[i] : __shfl_sync(~0u, own.weight, first + i);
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
  }

  // Eight lanes have read the same line of each slot.
  __device__ __forceinline__ void discard(int column) const {
    const int lane = threadIdx.x % 32;
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < p.terms(); first += 8) {
      const int64_t row = __shfl_sync(~0u, own.row, first + lane % 8);
      if (row >= 0 && column < p.n)
        discard_line(static_cast<const T*>(p.y) + row * p.y_stride + column - lane % 8 * kVector);
    }
  }
};

// A block for each of a token's `parts`.
template <class T, int Chunks, bool Extra>
__global__ void __launch_bounds__(kThreads, Chunks == 1 ? 6 : 0)
    combine_rows(const RowCombine p, int parts, Discards discards) {
  const int token = blockIdx.x / parts, step = blockDim.x * kVector;
  const int column = (blockIdx.x - token * parts) * Chunks * step + threadIdx.x * kVector;
  launch_dependents();
  grid_dependency_wait();
  const TokenSum<T, Extra> sum{p, token, slot_of(p, token)};
  sum.template write<Chunks>(column, step);
  if (Chunks > 1 || !discards.rows) return;
  sum.discard(column);
#pragma unroll 1
  for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < discards.lines;
       i += gridDim.x * blockDim.x)
    discard_line(static_cast<const uint8_t*>(p.y) - (i + 1) * kL2LineBytes);
}

// Beside the GEMM, on the few SMs that it spares. To keep up, a warp takes several tokens.
constexpr int kTokensOfWarp = 4;

// blockIdx.y is the stripe, and the sort is complete. A stripe is `across` warps wide.
template <class T, bool Extra>
__global__ void __launch_bounds__(kThreads, 4)
    combine_stripes(const __grid_constant__ RowCombine p, int across, bool discards) {
  const Stripes& stripes = p.stripes;
  const int warp = blockIdx.x * kWarps + threadIdx.x / 32, first = warp / across * kTokensOfWarp,
            start = blockIdx.y * stripes.columns,
            column = start + warp % across * kWarpColumns + threadIdx.x % 32 * kVector;
  launch_dependents();
  Slot slots[kTokensOfWarp];
#pragma unroll
  for (int i = 0; i < kTokensOfWarp; ++i) slots[i] = slot_of(p, first + i, first + i < p.tokens);
  if (threadIdx.x == 0) {
    const int all =
        *stripes.rows * ceil_div(min(stripes.columns, p.n - start), stripes.tile_columns);
    while (load_and_acquire(stripes.stored + blockIdx.y) != all) __nanosleep(200);
  }
  __syncthreads();
#pragma unroll 1
  for (int token = first; token < min(first + kTokensOfWarp, p.tokens); ++token) {
    const TokenSum<T, Extra> sum{p, token, slots[0]};
    sum.template write<1>(column);
    if (discards) sum.discard(column);
#pragma unroll
    for (int i = 1; i < kTokensOfWarp; ++i) slots[i - 1] = slots[i];
  }
  // So that this kernel's end implies the GEMM's. Any earlier block would hold on to its SM.
  if (blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y) grid_dependency_wait();
}

template <class T>
void add_stripes(const RowCombine& p, Plan& plan) {
  static_assert(kStripeUnit % kWarpColumns == 0);
  const int across = p.stripes.columns / kWarpColumns;
  const Blocks blocks(ceil_div(ceil_div(p.tokens, kTokensOfWarp) * across, kWarps),
                      ceil_div(p.n, p.stripes.columns));
  plan.add("combine_stripes",
           p.shared || p.accumulates ? combine_stripes<T, true> : combine_stripes<T, false>,
           {.blocks = blocks, .threads = kThreads, .pdl = true}, p, across, discards_of(p).rows);
}

template <class T>
void add_rows(const RowCombine& p, Plan& plan) {
  const bool extra = p.shared || p.accumulates, sparse = p.sparse && !extra;
  const int warps = ceil_div(p.n, kWarpColumns * (sparse ? 4 : 1)), parts = ceil_div(warps, kWarps);
  const Grid grid{.blocks = p.tokens * parts,
                  .threads = 32 * ceil_div(warps, parts),
                  .shared_bytes = spreading_bytes(p.tokens * parts, plan.gpu),
                  .pdl = true};
  plan.add("combine_rows",
           extra    ? combine_rows<T, 1, true>
           : sparse ? combine_rows<T, 4, false>
                    : combine_rows<T, 1, false>,
           grid, p, parts, discards_of(p));
}

}  // namespace

void add_combine(const RowCombine& p, Plan& plan) {
  if (p.tokens == 0 || p.n == 0) return;
  with_16_bit_type(p.out.dtype,
                   [&]<class T>() { (p.stripes.stored ? add_stripes<T> : add_rows<T>)(p, plan); });
}

}  // namespace gmg
