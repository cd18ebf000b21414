// The main loop for FP8 x by 4-bit weights, which two consumer warpgroups convert to E4M3 in
// registers. x has one scale for each row.
//
// The tensor cores truncate their FP8 sums, so those move to FP32 after a stage or half of one. A
// warpgroup multiplies 128 values of its box while it converts the next. The loop is bound by issue
// slots, so it has only that one box, by as many rows of x as its registers hold.
//
// A format's Fp8Run is 128 values of a row. The four lanes that share two rows each make one of a
// stage's four runs, from the address of its scales. It has:
//
//   kSharesUnit             whether a row's two runs have the same unit
//   kHasTable, entry(i)     a table of 256 entries of 8 bytes, which it reads in shared memory
//   of_lane(c)              the run that lane c of the four has made, less its unit
//   convert(codes, chunk)   the lane's four even values and its four odd ones, of the chunk-th 32
//   unit                    what those values must be multiplied by
#pragma once

#include "kernels/sm90/gemm/one_box.cuh"
#include "kernels/sm90/gemm/tile_loop.cuh"

namespace gmg::sm90::gemm {

template <class S>
struct W4a8Mainloop : Block<S> {
  using B = Block<S>;
  using B::p, B::s;
  using Box = float[S::kTokens / 2];
  using Run = typename S::Format::Fp8Run;

  const int warpgroup;
  PipelineState at{};

  // A box's 128 values of k.
  struct Converted {
    uint32_t a[4][4];
    float unit;  // of the lane's own run
  };

  __device__ bool never() const { return s.stages == 0; }

  __device__ uint32_t table() const { return cute::cast_smem_ptr_to_uint(this->memory.table); }

  // `own` is the lane's run, which is made with a stage's first half.
  __device__ __forceinline__ void convert(Converted& to, Run& own, uint32_t weights,
                                          const RowScales<S>& scales, int half, uint32_t k) const {
    const uint32_t stage = this->address(at);
    if (half == 0) own = {p.w.scale_groups, stage + scales.place + scales.offset(k), table()};
    const Run runs[] = {own.of_lane(2 * half), own.of_lane(2 * half + 1)};
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const Words<4> codes = load_matrices(stage + (weights ^ 64 * half ^ 32 * pair));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int chunk = 2 * pair + i / 2;
        const uint2 values = runs[i % 2].convert(codes[i], chunk);
        to.a[chunk][i % 2] = values.x, to.a[chunk][2 + i % 2] = values.y;
      }
    }
    to.unit = own.unit;
    // ptxas would wait for the tensor cores first, and convert afterwards. Stores that never happen
    // keep the order.
    if (!never()) return;
#pragma unroll
    for (const auto& a : to.a) {
      asm volatile("st.volatile.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(stage), "r"(a[0]),
                   "r"(a[1]), "r"(a[2]), "r"(a[3])
                   : "memory");
    }
  }

  template <int N>
  __device__ __forceinline__ void accumulate(Box& sum, uint32_t weights,
                                             const RowScales<S>& scales) {
    float product[N / 2] = {};
    // Where ptxas can see that a product overwrites its registers, it moves them about and spills.
    const auto start = [&](const Converted& w, uint32_t stage, int half) {
      const uint32_t x = stage + (S::kWBytes + half * s.tokens * 128) / 16;
      cute::warpgroup_arrive();
#pragma unroll
      for (int chunk = 0; chunk < 4; ++chunk) {
        start_from_registers<typename S::Element, N>(
            product, w.a[chunk], describe<true>(x + 2 * chunk),
            chunk > 0 || (half > 0 && Run::kSharesUnit) || never());
      }
      cute::warpgroup_commit_batch();
    };
    const auto finish = [&](const Converted& w, int half) {
      const float top = __shfl_sync(~0u, w.unit, 2 * half, 4),
                  bottom = __shfl_sync(~0u, w.unit, 2 * half + 1, 4);
      cute::warpgroup_wait<0>();
      add_scaled(sum, product, top, bottom);
    };
    Converted first, second;
    Run own;
    uint32_t k = 0;
    this->wait_for(at);
    convert(first, own, weights, scales, 0, k);
#pragma unroll 1
    while (k + 128 < p.k) {
      const uint32_t used = at.stage, stage = this->operand_address(at);
      start(first, stage, 0);
      convert(second, own, weights, scales, 1, k);
      Run::kSharesUnit ? cute::warpgroup_wait<0>() : finish(first, 0);
      if ((k += S::kStageK) < p.k) this->advance(at), this->wait_for(at);
      start(second, stage, 1);
      convert(first, own, weights, scales, 0, k);
      finish(second, 1);
      if (k < p.k) this->release(used);
    }
    if (k < p.k) start(first, this->operand_address(at), 0), finish(first, 0);
    const uint32_t x_scales = this->address(at) + S::kXScalesAt + thread_number() % 4 * 8;
#pragma unroll
    for (int token = 0; token < N; token += 8) {
      const auto two = load_shared<float2>(x_scales + 4 * token);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& value = sum[token / 2 + i];
        value *= i % 2 ? two.y : two.x;
        cute::warpgroup_fence_operand(value);
      }
    }
    this->release(at.stage), this->advance(at);
  }

  __device__ __forceinline__ void run() {
    if constexpr (Run::kHasTable) {
      store_shared(table() + 8 * threadIdx.x, Run::entry(threadIdx.x));
      sync_threads<256>(3);
    }
    const OneBoxLane<S> lane{*this};
    const uint32_t weights = lane.weights();
    const RowScales<S> scales = lane.scales(lane_id() % 2, lane_id() % 4 / 2 * 128);
    consume_tiles(*this, warpgroup, at,
                  [&]<int N>(Box(&sum)[1], const Tile&)
                      __attribute__((always_inline)) { accumulate<N>(sum[0], weights, scales); });
  }
};

}  // namespace gmg::sm90::gemm
