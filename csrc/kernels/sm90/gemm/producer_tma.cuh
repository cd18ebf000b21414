// The producer that loads both operands by TMA. Its two other warps trim stages where the groups
// split k, or fetch block scales.
#pragma once

#include "kernels/sm90/gemm/producer_scale.cuh"

namespace gmg::sm90::gemm {

template <class S>
struct TmaProducer : Block<S> {
  using B = Block<S>;
  using B::memory, B::p, B::s, B::params;
  static constexpr int kSize = sizeof(typename S::Element);

  static void describe(Params& params, const Plan& plan) {
    const GemmProblem& p = params.gemm;
    const GemmSchedule& s = params.schedule;
    if (S::kProducer == Producer::kElements || p.k == 0) return;
    if (!S::kXMajorK) params.x[0] = box_map(plan, matrices_of(p.x), 64 / s.cluster);
    for (int width = S::kStep; S::kXMajorK && width <= s.tokens; width += S::kStep)
      params.x[width / 16 - 1] = box_map(plan, matrices_of(p.x), width / s.cluster);
    const auto map_of = [&](const Operand& w) {
      ByteMatrices matrices = matrices_of(w);
      matrices.l2_promotion = s.w_promotion;
      return box_map(plan, matrices, S::kWMajorK ? S::kWeightRows : 64);
    };
    if (!S::kConverts && p.groups > 0) params.w = map_of(p.w);
    if (p.w.appends()) params.appended_w = map_of(p.w.last());
  }

  __device__ int warps() const {
    return S::kArrivals + 2 * (this->trims() || this->has_block_scales());
  }

  __device__ __forceinline__ void assist() const {
    if (this->trims()) {
      trim_stages();
    } else if (this->has_block_scales()) {
      if constexpr (S::kHasBlockScales) ScaleProducer<S>{*this}.run();
    }
  }

  __device__ static void* place(uint32_t address) { return __cvta_shared_to_generic(address); }

  template <bool MajorK>
  __device__ __forceinline__ void load_w(const Tile& tile, int k, Barrier& full,
                                         uint32_t to) const {
    const int matrix = p.w.group_stride ? p.w.index_of(tile.group) : 0;
#pragma unroll
    for (int box = 0; box < (MajorK ? 1 : S::kWeightRows / 64); ++box) {
      load_box(params.w_for(tile.group), full, place(to + box * kBoxBytes),
               (MajorK ? k : tile.n + 64 * box) * kSize, MajorK ? tile.n : k, matrix,
               this->w_hint());
    }
  }

  // Each block of a cluster loads its share of the lines for all. Rows past the tile's are
  // harmless.
  template <bool MajorK, int Cluster>
  __device__ __forceinline__ void load_x(const Tile& tile, int width, int k, Barrier& full,
                                         uint32_t to) const {
    const int matrix = p.x.group_stride ? tile.group : 0;
    const int first = Cluster == 1 ? 0 : blockIdx.y * (MajorK ? width / 2 : 32);
    const auto load = [&](const CUtensorMap& map, int byte, int line) {
      B::template load_for_cluster<Cluster>(map, full, to + first * 128, byte, line + first,
                                            matrix);
    };
    if constexpr (MajorK) {
      load(params.x[width / 16 - 1], k * kSize, tile.row);
    } else {
#pragma unroll 1
      for (int row = tile.row; row < tile.row + width; row += 64, to += kBoxBytes)
        load(params.x[0], row * kSize, k);
    }
  }

  template <int Cluster>
  __device__ __forceinline__ void load_tile(const Tile& tile, PipelineState& at) const {
    const int width = round_up(tile.rows, S::kXMajorK ? S::kStep : 64);
    const int bytes = (S::kConverts ? 0 : S::kWBytes) + width * 128;
    const bool in_twos = Cluster == 1 && S::kWMajorK && S::kXMajorK && s.loads_in_twos;
#pragma unroll 1
    for (int left = B::stages_of(tile), k = B::first_k(tile); left > 0;
         --left, k += S::kStageK, this->advance(at)) {
      Barrier& full =
          (this->trims() & this->needs_trimming(tile, k) ? memory.landed : memory.full)[at.stage];
      if (in_twos && k / S::kStageK % 2 == 0 && left > 1) {  // the next must have room too
        PipelineState next = at;
        this->advance(next), memory.empty[next.stage].wait(next.phase ^ 1);
      }
      memory.empty[at.stage].wait(at.phase ^ 1);
      if (!cute::elect_one_sync()) continue;
      full.arrive_and_expect_tx(bytes);
      if constexpr (!S::kConverts) load_w<S::kWMajorK>(tile, k, full, this->address(at));
      load_x<S::kXMajorK, Cluster>(tile, width, k, full, this->address(at) + S::kWBytes);
    }
  }

  __device__ __forceinline__ void load() const {
    if constexpr (S::kProducer == Producer::kElements) return;
    PipelineState at;
    this->for_each_tile([&](const Tile& tile, uint32_t) {
      // The previous GEMM, which may still be running, has stored x with plain stores.
      if (p.dependency.counters) asm volatile("fence.proxy.async.global;" ::: "memory");
      this->with_cluster([&]<int Cluster>() { load_tile<Cluster>(tile, at); });
    });
  }

  // Zeroes all but [begin, end) of a stage's k, in `rows` rows. Zeros in one operand would not do,
  // since the other may hold NaN there.
  __device__ __forceinline__ void trim(uint32_t operand, bool k_major, int rows, int begin,
                                       int end) const {
    const int thread = threadIdx.x % kAssistThreads;
    if (!k_major) {
#pragma unroll 1
      for (int line = thread / 8; line < 64; line += 8) {
        if (line >= begin && line < end) continue;
#pragma unroll
        for (int box = 0; box < 4; ++box) {
          if (64 * box < rows)
            store_shared(operand + box * kBoxBytes + line * 128 + thread % 8 * 16, uint4{});
        }
      }
      return;
    }
    // A thread has the same chunk of every eighth line, and so the same k.
    const int first = (thread % 8 ^ thread / 8) * 16, from = begin * kSize - first,
              to = end * kSize - first;
    if (from <= 0 && to >= 16) return;
    const auto below = [](int bytes) { return __funnelshift_lc(~0u, 0, max(8 * bytes, 0)); };
    const auto kept = [&](int word) { return below(to - 4 * word) & ~below(from - 4 * word); };
    const uint4 mask{kept(0), kept(1), kept(2), kept(3)};
#pragma unroll 1
    for (uint32_t at = operand + 16 * thread; at < operand + rows * 128; at += 2048) {
      uint4 v[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) v[i] = load_shared<uint4>(at + 1024 * i);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        store_shared(at + 1024 * i,
                     uint4{v[i].x & mask.x, v[i].y & mask.y, v[i].z & mask.z, v[i].w & mask.w});
    }
  }

  __device__ __forceinline__ void trim_stages() const {
    PipelineState next;
    uint32_t phases = 0;
    this->for_each_tile([&](const Tile& tile, uint32_t) {
      const int stages = B::stages_of(tile);
#pragma unroll 1
      for (int i = 0; i < stages; i = max(i + 1, stages - 1)) {  // the first and the last
        const int k = B::first_k(tile) + i * S::kStageK;
        if (!this->needs_trimming(tile, k)) continue;
        PipelineState at = next;
        this->skip(at, i);
        memory.landed[at.stage].wait(phases >> at.stage & 1);
        phases ^= 1 << at.stage;
        const int begin = max(tile.k_begin - k, 0), end = min(tile.k_end - k, S::kStageK);
        trim(this->address(at), p.w.k_major, S::kWeightRows, begin, end);
        trim(this->address(at) + S::kWBytes, p.x.k_major, round_up(tile.rows, 16), begin, end);
        fence_proxy_async();
        sync_threads<kAssistThreads>(3);
        if (threadIdx.x % kAssistThreads == 0) memory.full[at.stage].arrive();
      }
      this->skip(next, stages);
    });
  }
};

}  // namespace gmg::sm90::gemm
