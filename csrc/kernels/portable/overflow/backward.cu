// Takes a token through the backward pass again in FP32, where the FP16 layer overflowed.

#include "kernels/portable/overflow/block.cuh"

namespace gmg {
namespace {

using namespace overflow;

struct Repair : Block {
  const GradientRepair& p;

  __device__ int row_at(int token, int place) const { return p.row[token * top_k + place]; }

  __device__ __forceinline__ bool finds_overflow(int token, const Searchers& searchers) const {
    bool found = p.for_hidden.data &&
                 searchers.finds_overflow(p.for_hidden.data, int64_t{token} * hidden, hidden);
#pragma unroll 1
    for (int place = 0; place < top_k; ++place) {
      const int row = row_at(token, place);
      if (row < 0) continue;
      if (searchers.thread == 0) p.in_bf16[row] = false;
      found |= searchers.finds_overflow(p.dz, row * p.dz_stride, up.weights.rows);
      found |= !p.for_bias && searchers.finds_overflow(p.h, row * p.h_stride, width);
      found |= !p.for_bias && searchers.finds_overflow(p.projected.data, row * p.projected.stride,
                                                       p.projected.stride);
    }
    return found;
  }

  // The gradient belongs to the values that the forward pass saved, with their roundings and any
  // FP8 activations. Only those that overflowed keep their new value in `Memory::z`.
  __device__ __forceinline__ void take_saved(const Units& units, int unit, int row) const {
    const __half* saved =
        static_cast<const __half*>(p.preactivation) + int64_t{row} * up.weights.rows;
    for (int is_up = 0; is_up <= units.activation.gated(); ++is_up) {
      const float z = saved[units.row(unit, is_up)];
      if (isfinite(z)) memory.z[units.place(unit, is_up)] = z;
    }
  }

  // From dh in `Memory::h`, stores a unit's dz and h, and leaves dz in `Memory::z`. Returns its
  // share of the routing weight's gradient.
  __device__ __forceinline__ float differentiate(const Units& units, int unit, int row,
                                                 const Choice& choice) const {
    const Slopes f = slopes(units.activation, input(units, unit, false, choice),
                            input(units, unit, true, choice));
    const float dh = memory.h[unit];
    float for_weight = up.weight_on_input ? 0.f : dh * f.value;
    for (int is_up = 0; is_up <= units.activation.gated(); ++is_up) {
      float& z = memory.z[units.place(unit, is_up)];
      const float for_input = dh * (is_up ? f.by_up : f.by_gate);
      if (up.weight_on_input) for_weight += for_input * z;
      z = for_input * (p.for_bias ? 1.f : choice.weight);
      static_cast<__nv_bfloat16*>(p.dz)[row * p.dz_stride + units.row(unit, is_up)] = z;
    }
    if (!p.for_bias) {
      static_cast<__nv_bfloat16*>(p.h)[row * p.h_stride + units.first + unit] =
          f.value * weight_after(choice);
    }
    return for_weight;
  }

  __device__ __forceinline__ void add_slot(int token, int place, Range columns) const {
    const Choice choice = memory.choices[place];
    const int row = row_at(token, place);
    const auto dy = row_of(p.dy, token);
    float for_weight = 0.f;
    for_units(row_of(up.x, token), choice.expert, [&](const Units& units) {
      clear(memory.h, units.count);
      add_product(memory.h, down.weights, down_adapter, choice.expert, {0, hidden}, units, true,
                  dy);
      for (int i = threadIdx.x; i < units.count; i += kThreads) {
        take_saved(units, i, row);
        for_weight += differentiate(units, i, row, choice);
      }
      __syncthreads();
#pragma unroll 1
      for (int part = 0; part < units.parts(); ++part) {
        add_product(memory.total, up.weights, up_adapter, choice.expert, units.rows(part), columns,
                    true, PlainRow<float>{memory.z + part * kMaxUnits});
      }
    });
    if (threadIdx.x == 0) p.in_bf16[row] = true;
    if (!p.for_weights.data) return;
    for (int i = threadIdx.x; i < hidden && down.bias.data && !up.weight_on_input; i += kThreads)
      for_weight += dy[i] * read_float(down.bias, int64_t{choice.expert} * hidden + i);
    for_weight = warp_sum(for_weight);
    if (lane == 0) memory.h[warp] = for_weight;
    __syncthreads();
    for_weight = warp_sum(lane < kWarps ? memory.h[lane] : 0.f);
    if (threadIdx.x == 0) write_float(p.for_weights, token * top_k + place, for_weight);
    __syncthreads();
  }

  __device__ __forceinline__ void repair(int token) const {
    if (!is_finite(up.x, token) || !is_finite(p.dy, token)) return;
    if (!set_choices(lane < top_k ? given_choice(up.slots, token * top_k + lane) : Choice{}))
      return;
    sum_into(p.for_hidden, token, [&](Range columns) {
#pragma unroll 1
      for (int place = 0; place < top_k; ++place) {
        if (memory.choices[place].expert >= 0) add_slot(token, place, columns);
      }
    });
  }
};

__global__ void __launch_bounds__(kThreads, 1)
    repair_gradients(const __grid_constant__ GradientRepair p) {
  extern __shared__ __align__(16) uint8_t shared[];
  const Repair block{
      {p.up, p.down, *reinterpret_cast<Memory*>(shared), &p.up_adapter, &p.down_adapter}, p};
  block.for_overflowed(
      [&](int token, const Searchers& searchers) { return block.finds_overflow(token, searchers); },
      [&](int token) { block.repair(token); });
}

}  // namespace

void add_gradient_repair(const GradientRepair& p, Plan& plan) {
  plan.add("repair_gradients", repair_gradients, grid_for(p.up.slots.tokens, plan.gpu), p);
}

}  // namespace gmg
