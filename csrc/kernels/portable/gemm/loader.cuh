// Copies one operand's share of each stage, in chunks of 16 bytes. What lies outside the tile's k
// becomes zero.
#pragma once

#include "kernels/portable/gemm/block.cuh"

namespace gmg::portable {

// `Rows` rows by `StageK` values of `Bits` bits, as lines along the contiguous axis. Chunk c of
// line l lies at place c ^ (l >> Shift & Mask) of that line.
template <int Bits, int Rows, int StageK, bool KMajor, int Mask = 0, int Shift = 0>
struct Lines {
  static constexpr bool kKMajor = KMajor;
  static constexpr int kBits = Bits, kStageK = StageK, kValues = 128 / Bits;
  static constexpr int kLines = KMajor ? Rows : StageK,
                       kChunks = (KMajor ? StageK : Rows) / kValues;
  static constexpr int kPitch = 16 * kChunks, kBytes = kLines * kPitch;

  __device__ static uint32_t offset(uint32_t line, uint32_t chunk) {
    return line * kPitch + (chunk ^ (line >> Shift & Mask)) * 16;
  }
};

// As copy16_if. A stage takes only a little of each line, so L2 also fetches what follows.
__device__ __forceinline__ void copy16_of_line(bool wanted, uint32_t to, const void* from,
                                               bool real) {
  asm volatile(
      "{.reg .pred p, skip; setp.ne.u32 p, %3, 0; setp.eq.u32 skip, %2, 0;"
      "@p cp.async.cg.shared.global.L2::256B [%0], [%1], 16, skip;}" ::"r"(to),
      "l"(from), "r"(uint32_t{real}), "r"(uint32_t{wanted}));
}

// Unless `AnyLayout`, the planner has made sure that every chunk is aligned and whole. With
// `OwnLines`, each warp copies 32 adjacent lines.
template <class L, bool IsW, bool AnyLayout, bool OwnLines = false>
class Loader {
  static constexpr int kLineStep = (OwnLines ? 32 : kThreads) / L::kChunks;
  static_assert(!OwnLines || L::kLines == kThreads);

 public:
  static constexpr int kCopies = ceil_div(L::kLines * L::kChunks, kThreads);

  __device__ __forceinline__ explicit Loader(const Block& block) : block(block) {
    const GemmTile& tile = block.tile;
    const Operand& of = operand();
    if constexpr (AnyLayout) {
      const int edges = L::kKMajor ? tile.k_begin | tile.k_end
                        : IsW      ? block.p.n | block.weight_end(0)
                                   : block.p.rows;
      whole = (reinterpret_cast<uintptr_t>(start()) | of.line_stride()) % 16 == 0 &&
              edges % L::kValues == 0;
    }
    const int k = block.first_k() + (L::kKMajor ? chunk() * L::kValues : line());
    past_begin = k - tile.k_begin, length = tile.k_end - tile.k_begin;
    if constexpr (L::kKMajor) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i)
        from[i] =
            start() + source(line() + i * kLineStep) * of.row_stride + k * int64_t{L::kBits} / 8;
    } else {
      from[0] = start() + k * of.k_stride + (source(chunk() * L::kValues) & ~7) * int64_t{2};
    }
  }

  // A stage takes copy(i) for each i, and then finish().
  __device__ __forceinline__ void copy(int i, uint32_t to, bool wanted) {
    to += L::offset(line(), chunk()) + i * kLineStep * L::kPitch;
    wanted &= whole && ((i + 1) * kLineStep <= L::kLines || line() + i * kLineStep < L::kLines);
    if constexpr (L::kKMajor) {
      copy16_of_line(wanted, to, from[i], in_range(past_begin, length));
      from[i] += L::kPitch;
    } else {
      copy16_of_line(wanted, to, from[0], in_range(past_begin + i * kLineStep, length));
      from[0] += kLineStep * operand().k_stride;
    }
  }

  __device__ __forceinline__ void finish(uint32_t to, bool wanted) {
    if (!whole && wanted) [[unlikely]]
      load_piecemeal(to);
    past_begin += L::kStageK;
  }

 private:
  __device__ static int line() {
    return OwnLines ? Block::warp() * 32 + lane_id() / L::kChunks : threadIdx.x / L::kChunks;
  }
  __device__ static int chunk() { return threadIdx.x % L::kChunks; }
  __device__ const Operand& operand() const { return IsW ? block.p.w : block.p.x; }
  __device__ const uint8_t* start() const {
    return operand().data + block.tile.group * operand().group_stride;
  }
  __device__ __forceinline__ int source(int row) const {
    return IsW ? block.source_in_w(row) : block.source_in_x(row);
  }

  // Chunks that are not aligned, or that an edge cuts, go value by value.
  __device__ __forceinline__ void load_piecemeal(uint32_t to) const {
    using Value = std::conditional_t<L::kBits == 16, uint16_t, uint8_t>;
    const Operand& of = operand();
#pragma unroll 1
    for (int i = 0, at = line(); i < kCopies && at < L::kLines; ++i, at += kLineStep) {
      const int row = L::kKMajor ? at : chunk() * L::kValues, first = source(row),
                k = past_begin + (L::kKMajor ? 0 : i * kLineStep);
      const int begin = L::kKMajor ? -k : 0, end = L::kKMajor ? length - k
                                                   : in_range(k, length)
                                                       ? source(row + L::kValues - 1) - first + 1
                                                       : 0;
      const auto* values = reinterpret_cast<const Value*>(start() + first * of.row_stride +
                                                          (block.tile.k_begin + k) * of.k_stride);
      const uint32_t place = to + L::offset(at, chunk());
      if (begin <= 0 && end >= L::kValues && reinterpret_cast<uintptr_t>(values) % 16 == 0) {
        copy16(place, values, true);
        continue;
      }
#pragma unroll 4
      for (int j = 0; j < L::kValues; ++j)
        store_shared<Value>(place + j * sizeof(Value), j >= begin && j < end ? values[j] : 0);
    }
  }

  const Block& block;
  const uint8_t* from[L::kKMajor ? kCopies : 1];
  int past_begin, length;  // this thread's k and the tile's end, from the tile's k_begin
  bool whole = true;
};

// A pipeline of stages in shared memory. `S` has the loaders `w` and `x`, x's place `kXAt` in a
// stage of `kBytes`, and load_scales(stage, wanted).
template <class S>
class Pipeline {
  static constexpr int kStages = stages_of(S::kBytes), kOfW = decltype(S::w)::kCopies,
                       kCopies = kOfW + decltype(S::x)::kCopies;
  static_assert(kStages >= 3 && S::kBytes % 128 == 0);

 public:
  uint32_t stage;

  __device__ __forceinline__ Pipeline(const Block& block, int stage_k, S& loaders)
      : stage(block.pipeline),
        loaders(loaders),
        first(block.pipeline),
        previous(block.pipeline),
        left(ceil_div(block.tile.k_end - block.first_k(), stage_k) + kStages - 1) {
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i, previous += S::kBytes, --left)
      refill(0, 1), finish_refill();
  }

  // Until this thread's share of the oldest stage that is on its way has landed.
  __device__ __forceinline__ static void wait_for_own() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
  }

  // Until all of that stage has landed, and all have read the stage before it.
  __device__ __forceinline__ static void wait() { wait_for_own(), __syncthreads(); }

  // One part of the copies into the free stage. Copies are slow to issue, and hold up the loads
  // from shared memory behind them, so a main loop spreads them among its products.
  __device__ __forceinline__ void refill(int part, int parts) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i * parts / kCopies != part) continue;
      if (i < kOfW) loaders.w.copy(i, previous, wanted());
      if (i >= kOfW) loaders.x.copy(i - kOfW, previous + S::kXAt, wanted());
    }
  }

  __device__ __forceinline__ void finish_refill() {
    loaders.load_scales(previous, wanted());
    loaders.w.finish(previous, wanted()), loaders.x.finish(previous + S::kXAt, wanted());
    commit_copies();
  }

  // Returns whether there is another stage.
  __device__ __forceinline__ bool advance() {
    previous = stage;
    stage = stage == first + (kStages - 1) * S::kBytes ? first : stage + S::kBytes;
    return --left > 0;
  }

 private:
  __device__ bool wanted() const { return left >= kStages; }

  S& loaders;
  uint32_t first, previous;
  int left;  // stages to multiply
};

}  // namespace gmg::portable
