// What the kernels of kernels/overflow.h share: a block finds the tokens that overflowed, and takes
// each through its experts alone, with every vector in FP32 in shared memory.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/overflow.h"
#include "kernels/shared/device/array.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/epilogue/activation.cuh"
#include "kernels/shared/formats/expand.cuh"
#include "kernels/shared/input.cuh"
#include "kernels/shared/select.cuh"

namespace gmg::overflow {

inline constexpr int kThreads = 512, kWarps = kThreads / 32;
// How much of H and of I shared memory holds at a time.
inline constexpr int kMaxColumns = 8192, kMaxUnits = 1024;
inline constexpr int kStrip = 32 * kVector;

struct Range {
  int first, count;
};

struct alignas(16) Memory {
  float total[kMaxColumns];  // over the token's slots
  float z[2 * kMaxUnits], h[kMaxUnits], projected[kMaxRank];
  float partial[kWarps][kStrip];
  Choice choices[kMaxTopK];
  bool overflowed[kWarps];
};

// A few tokens get a block each, and many a warp each.
inline Grid grid_for(int tokens, const GpuSpec& gpu) {
  const unsigned each = std::bit_floor<unsigned>(std::clamp(tokens / (2 * gpu.sms), 1, kWarps));
  return {.blocks = ceil_div(unsigned(tokens), each),
          .threads = kThreads,
          .shared_bytes = sizeof(Memory),
          .pdl = true};
}

// The threads that look at one token.
struct Searchers {
  int thread, threads;

  // Whether this thread's share of the FP16 values holds an infinity or NaN.
  __device__ __forceinline__ bool finds_overflow(const void* rows, int64_t start, int count) const {
    uint32_t found = 0;
#pragma unroll 4
    for (int at = thread * kVector; at < count; at += threads * kVector) {
      const auto words = bit_cast<Words<4>>(
          Vector<__half>::read(static_cast<const __half*>(rows) + start + at, count - at));
      // Only an exponent of all ones carries into the sign.
#pragma unroll
      for (uint32_t pair : words.word) found |= (pair & 0x7C007C00) + 0x04000400;
    }
    return found & 0x80008000;
  }
};

// Some of an expert's I units, and where their gates and ups lie in `Memory::z` and in w13.
struct Units : Range {
  const Activation& activation;
  int width;

  __device__ int parts() const { return 1 + activation.halves(); }
  __device__ Range rows(int part) const {
    return {(first << activation.interleaved) + part * width, count << activation.interleaved};
  }
  __device__ int place(int unit, bool up) const {
    return activation.interleaved ? 2 * unit + up : unit + up * kMaxUnits;
  }
  __device__ int row(int unit, bool up) const {
    return activation.interleaved ? 2 * (first + unit) + up : first + unit + up * width;
  }
};

// All members are for the whole block.
struct Block {
  const SkinnyGemm &up, &down;
  Memory& memory;
  const Adapter *up_adapter, *down_adapter;  // or null
  const int hidden = up.weights.k, width = down.weights.k, top_k = up.slots.rule.top_k;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;

  // Calls repair(token) with each of the block's tokens for which a thread's look(token, searchers)
  // is true. A block's tokens lie far apart, since those that overflow may be adjacent.
  template <class Look, class Repair>
  __device__ __forceinline__ void for_overflowed(Look look, Repair repair) const {
    const uint32_t tokens = up.slots.tokens;
    const int log_each = 32 - __clz((tokens - 1) / gridDim.x), threads = kThreads >> log_each;
    const auto token_of = [&](int warp) { return blockIdx.x + 32 * warp / threads * gridDim.x; };
    launch_dependents();
    grid_dependency_wait();
    const bool found = token_of(warp) < tokens &&
                       look(token_of(warp), Searchers{int(threadIdx.x) % threads, threads});
    if (const bool any = __any_sync(~0u, found); lane == 0) memory.overflowed[warp] = any;
    if (!__syncthreads_or(found)) return;
#pragma unroll 1
    for (uint32_t i = 0, done = tokens; i < kWarps; ++i) {
      if (memory.overflowed[i] && token_of(i) != done) repair(done = token_of(i));
    }
  }

  __device__ __forceinline__ bool is_finite(const void* rows, int token) const {
    return !__syncthreads_or(Searchers{int(threadIdx.x), kThreads}.finds_overflow(
        rows, int64_t{token} * hidden, hidden));
  }

  // By the first warp, with each lane's place. Returns whether the weights that count are finite.
  __device__ __forceinline__ bool set_choices(const Choice& own) const {
    if (warp == 0) memory.choices[lane] = own;
    return !__syncthreads_or(warp == 0 && lane < top_k && own.expert >= 0 && !isfinite(own.weight));
  }

  __device__ __forceinline__ static void clear(float* values, int count) {
    for (int i = threadIdx.x; i < count; i += kThreads) values[i] = 0.f;
    __syncthreads();
  }

  // to += w * v or, if `back`, w^T * v, for those rows and columns of the expert's weights, with
  // their adapter.
  template <class V>
  __device__ __forceinline__ void add_product(float* to, const Operand& w, const Adapter* adapter,
                                              int expert, Range rows, Range columns, bool back,
                                              const V& v) const {
    const Range ranks{0, adapter ? adapter->rank() : 0};
    if (ranks.count > 0) clear(memory.projected, ranks.count);
#pragma unroll 1
    for (int projects = 0; projects <= (ranks.count > 0); ++projects) {
      add_plain_product(projects ? memory.projected : to,
                        !projects ? w
                        : back    ? adapter->b
                                  : adapter->a,
                        expert, projects && !back ? ranks : rows,
                        projects && back ? ranks : columns, back, v);
    }
    if (ranks.count == 0) return;
    if (threadIdx.x < ranks.count) memory.projected[threadIdx.x] *= adapter->scale;
    __syncthreads();
    add_plain_product(to, back ? adapter->a : adapter->b, expert, back ? ranks : rows,
                      back ? columns : ranks, back, PlainRow<float>{memory.projected});
  }

  // Calls visit(columns) with `Memory::total` cleared, and stores what that leaves there as the
  // token's row of `out`. Without an `out` there is one call, with no columns.
  template <class Visit>
  __device__ __forceinline__ void sum_into(const Array& out, int token, Visit visit) const {
    const int end = out.data ? hidden : 0;
    int first = 0;
#pragma unroll 1
    do {
      const Range columns{first, min(end - first, kMaxColumns)};
      clear(memory.total, columns.count);
      visit(columns);
      for (int i = threadIdx.x; i < columns.count; i += kThreads)
        write_float(out, int64_t{token} * hidden + first + i, memory.total[i]);
      __syncthreads();
    } while ((first += kMaxColumns) < end);
  }

  // Calls visit(units) with their w13 * x in `Memory::z`.
  template <class Row, class Visit>
  __device__ __forceinline__ void for_units(const Row& x, int expert, Visit visit) const {
#pragma unroll 1
    for (int first = 0; first < width; first += kMaxUnits) {
      const Units units{{first, min(width - first, kMaxUnits)}, up.activation, width};
      clear(memory.z, 2 * kMaxUnits);
#pragma unroll 1
      for (int part = 0; part < units.parts(); ++part) {
        add_product(memory.z + part * kMaxUnits, up.weights, up_adapter, expert, units.rows(part),
                    {0, hidden}, false, x);
      }
      visit(units);
    }
  }

  // By any thread: a unit's gate or up, as the activation takes it.
  __device__ __forceinline__ float input(const Units& units, int unit, bool is_up,
                                         const Choice& choice) const {
    if (is_up && !up.activation.gated()) return 0.f;
    const int64_t row = int64_t{choice.expert} * up.weights.rows + units.row(unit, is_up);
    return fmaf(memory.z[units.place(unit, is_up)], up.weight_on_input ? choice.weight : 1.f,
                read_float_or(up.bias, row, 0.f));
  }

  __device__ float weight_after(const Choice& choice) const {
    return up.weight_on_input ? 1.f : choice.weight;
  }
  __device__ PlainRow<__half> row_of(const void* rows, int token) const {
    return {static_cast<const __half*>(rows) + int64_t{token} * hidden};
  }

 private:
  template <class V>
  __device__ __forceinline__ void add_plain_product(float* to, const Operand& w, int expert,
                                                    Range rows, Range columns, bool back,
                                                    const V& v) const {
    const bool transposed = !w.k_major;
    const Range lines = transposed ? columns : rows, span = transposed ? rows : columns;
    transposed == back ? add_along_lines(to, w, expert, lines, span, v)
                       : add_across_lines(to, w, expert, lines, span, v);
    __syncthreads();
  }

  template <class V>
  __device__ __forceinline__ void add_along_lines(float* to, const Operand& w, int expert,
                                                  Range lines, Range span, const V& v) const {
#pragma unroll 1
    for (int i = warp; i < lines.count; i += kWarps) {
      const WeightLine<__half> line(w, expert, lines.first + i);
      float sum = 0.f, values[kVector];
#pragma unroll 2
      for (int at = lane * kVector; at < span.count; at += kStrip) {
        const auto vector = v.read(at, span.count - at);
        line.read(span.first + at, span.first + span.count, values);
#pragma unroll
        for (int j = 0; j < kVector; ++j) sum += values[j] * vector[j];
      }
      sum = warp_sum(sum);
      if (lane == 0) to[i] += sum;
    }
  }

  template <class V>
  __device__ __forceinline__ void add_across_lines(float* to, const Operand& w, int expert,
                                                   Range lines, Range span, const V& v) const {
#pragma unroll 1
    for (int first = 0; first < span.count; first += kStrip) {
      const int at = first + lane * kVector;
      float sums[kVector] = {}, values[kVector];
#pragma unroll 2
      for (int i = warp; i < lines.count && at < span.count; i += kWarps) {
        WeightLine<__half>(w, expert, lines.first + i)
            .read(span.first + at, span.first + span.count, values);
        const float factor = v[i];
#pragma unroll
        for (int j = 0; j < kVector; ++j) sums[j] += values[j] * factor;
      }
      __syncthreads();
#pragma unroll
      for (int j = 0; j < kVector; ++j) memory.partial[warp][lane * kVector + j] = sums[j];
      __syncthreads();
      if (threadIdx.x >= min(span.count - first, kStrip)) continue;
      for (const auto& of_warp : memory.partial) to[first + threadIdx.x] += of_warp[threadIdx.x];
    }
  }
};

}  // namespace gmg::overflow
