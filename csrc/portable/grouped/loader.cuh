// Copies one operand's share of each stage, in chunks of 16 bytes. What lies outside the tile's k
// becomes zero.
#pragma once

#include "portable/grouped/block.cuh"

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

// Unless `AnyLayout`, the planner has made sure that every chunk is aligned and whole.
template <class L, bool IsW, bool AnyLayout>
class Loader {
  static constexpr int kLineStep = kThreads / L::kChunks, kCopies = ceil_div(L::kLines, kLineStep);

 public:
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

  // Each call copies the next stage, if there is one.
  __device__ __forceinline__ void load(uint32_t to, bool wanted) {
    if (!whole && wanted) load_piecemeal(to);
    to += L::offset(line(), chunk());
    wanted &= whole;
#pragma unroll
    for (int i = 0; i < kCopies; ++i, to += kLineStep * L::kPitch) {
      if constexpr (L::kKMajor) {
        if ((i + 1) * kLineStep > L::kLines) wanted &= line() + i * kLineStep < L::kLines;
        copy16_if(wanted, to, from[i], in_range(past_begin, length));
        from[i] += L::kPitch;
      } else {
        copy16_if(wanted, to, from[0], in_range(past_begin + i * kLineStep, length));
        from[0] += kLineStep * operand().k_stride;
      }
    }
    past_begin += L::kStageK;
  }

 private:
  __device__ static int line() { return threadIdx.x / L::kChunks; }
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
    for (int i = 0, at = line(); at < L::kLines; ++i, at += kLineStep) {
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

// A ring of stages in shared memory, which `Filler::load(stage, wanted)` fills ahead of their use.
template <int StageBytes>
class Ring {
  static constexpr int kStages = stages_of(StageBytes);
  static_assert(kStages >= 3 && StageBytes % 128 == 0);

 public:
  uint32_t stage;

  template <class Filler>
  __device__ __forceinline__ Ring(const Block& block, int stage_k, Filler& filler)
      : stage(block.ring),
        first(block.ring),
        previous(block.ring),
        left(ceil_div(block.tile.k_end - block.first_k(), stage_k)) {
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i, previous += StageBytes) {
      filler.load(previous, i < left);
      commit_copies();
    }
  }

  // Until the oldest stage that is on its way has landed, and all have read the stage before that.
  __device__ __forceinline__ static void wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
    __syncthreads();
  }

  template <class Filler>
  __device__ __forceinline__ void refill(Filler& filler) const {
    filler.load(previous, left >= kStages);
    commit_copies();
  }

  // Returns whether there is another stage.
  __device__ __forceinline__ bool advance() {
    previous = stage;
    stage = stage == first + (kStages - 1) * StageBytes ? first : stage + StageBytes;
    return --left > 0;
  }

 private:
  uint32_t first, previous;
  int left;
};

}  // namespace gmg::portable
