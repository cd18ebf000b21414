// The activation's gradient, a warp for each row. It works out the activation again on the way.
//
// The last rows come first, since L2 still holds them, and the next GEMM starts with the first.

#include "kernels/gradient.h"
#include "kernels/shared/device/array.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/device/vector.cuh"
#include "kernels/shared/epilogue/activation.cuh"

namespace gmg {
namespace {

constexpr int kWarps = 4;

// Eight gates and their ups, as they lie in a row of the preactivation.
struct Columns {
  int first[2], count[2];
  bool interleaved;

  __device__ __forceinline__ Columns(const ActivationGradient& p, int at, bool interleaved)
      : interleaved(interleaved) {
    first[0] = at << interleaved, first[1] = first[0] + (interleaved ? kVector : p.width);
    count[0] = (p.width - at) << interleaved;
    count[1] = interleaved ? count[0] - kVector : p.activation.gated() ? count[0] : 0;
  }

  // From the order in memory to gates and then ups, or back.
  template <bool Back>
  __device__ __forceinline__ void reorder(float (&values)[2 * kVector]) const {
    if (!interleaved) return;
    float given[2 * kVector];
#pragma unroll
    for (int i = 0; i < 2 * kVector; ++i) given[i] = values[i];
#pragma unroll
    for (int i = 0; i < 2 * kVector; ++i)
      values[i] = given[Back ? i / 2 + i % 2 * kVector : i % kVector * 2 + i / kVector];
  }

  template <bool Whole, class T>
  __device__ __forceinline__ void read(const T* row, Vector<T> (&vectors)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      vectors[i] = Vector<T>::template read<Whole>(row + first[i], count[i]);
  }

  template <class T>
  __device__ __forceinline__ void widen(const Vector<T> (&vectors)[2],
                                        float (&values)[2 * kVector]) const {
#pragma unroll
    for (int i = 0; i < 2 * kVector; ++i) values[i] = vectors[i / kVector][i % kVector];
    reorder<false>(values);
  }

  template <bool Whole, class T>
  __device__ __forceinline__ void write(T* row, float (&values)[2 * kVector]) const {
    reorder<true>(values);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      Vector<T>::rounded(values + kVector * i).template write<Whole>(row + first[i], count[i]);
  }
};

template <class T>
__device__ __forceinline__ float dy_times_bias(const ActivationGradient& p, int64_t token,
                                               int64_t expert) {
  float total = 0.f;
  with_element_type<T>(p.down_bias, [&]<class B>(B* biases) {
    for (int at = threadIdx.x % 32 * kVector; at < p.hidden; at += 32 * kVector) {
      const auto dy =
          Vector<T>::read(static_cast<const T*>(p.dy) + token * p.hidden + at, p.hidden - at);
      const auto bias = Vector<B>::read(biases + expert * p.hidden + at, p.hidden - at);
#pragma unroll
      for (int i = 0; i < kVector; ++i) total += dy[i] * bias[i];
    }
  });
  return total;
}

// `Plain` is the common case, with less to do: whole vectors, a common activation with gate and up
// in halves, and no bias.
template <class T, bool Plain>
__global__ void __launch_bounds__(32 * kWarps, Plain ? 6 : 4)
    activation_gradient(const __grid_constant__ ActivationGradient p) {
  const int lane = threadIdx.x % 32;
  const int64_t row = p.slots - 1 - int(blockIdx.x * kWarps + threadIdx.x / 32);
  launch_dependents();
  grid_dependency_wait();
  if (row < 0) return;
  __builtin_assume(!Plain || p.activation.is_common());
  // An empty slot has no row, so the warp of that number stands in.
  const bool empty = p.rows.row[row] < 0;
  const int experts = p.source.local_experts, rows = experts > 0 ? p.rows.ends[experts - 1] : 0;
  if (empty && p.weight_gradient.data && lane == 0) write_float(p.weight_gradient, row, 0.f);
  if (row >= rows) return;

  const int token = p.rows.token[row];
  const auto slot = [&] {
    const bool own = lane < p.top_k && p.rows.row[token * p.top_k + lane] == row;
    return token * p.top_k + __ffs(__ballot_sync(~0u, own)) - 1;
  };
  float for_weight = 0.f;
  const float weight = p.rows.weight[row];
  const float before = p.weight_on_input ? weight : 1.f,
              after = p.weight_on_input || !p.out ? 1.f : weight;
  const int64_t n = p.width << p.activation.gated();
  int64_t expert = 0;
  if (p.bias.data || p.down_bias.data) {
    expert = read_integer(p.source.ids, slot());
    if (p.source.map_size >= 0) expert = read_integer(p.source.expert_map, expert);
  }
  T* h_row = static_cast<T*>(p.activation_rows) + row * p.activation_stride;
  const bool interleaved = !Plain && p.activation.interleaved;
  Vector<T> next_dh, next_z[2];
  const auto request = [&](int at) {
    next_dh = Vector<T>::template read<Plain>(h_row + at, p.out ? p.width - at : 0);
    Columns(p, at, interleaved)
        .read<Plain>(static_cast<const T*>(p.preactivation) + row * n, next_z);
  };
  request(threadIdx.x % 32 * kVector);
  for (int at = threadIdx.x % 32 * kVector; at < p.width; at += 32 * kVector) {
    const Columns columns(p, at, interleaved);
    const Vector<T> dh = next_dh;
    float z[2 * kVector], bias[2 * kVector] = {}, dz[2 * kVector], h[kVector];
    columns.widen(next_z, z);
    request(at + 32 * kVector);
    if constexpr (std::is_same_v<T, __half>) {
      // A clamp would hide that the saved value overflowed; see kernels/overflow.h.
#pragma unroll
      for (float& value : z) value = fmaf(value, 0.f, value);
    }
    if (!Plain && p.bias.data) {
      with_element_type<T>(p.bias, [&]<class B>(B* all) {
        Vector<B> vectors[2];
        columns.read<false>(all + expert * n, vectors);
        columns.widen(vectors, bias);
      });
    }
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const Slopes f = slopes(p.activation, fmaf(z[i], before, bias[i]),
                              fmaf(z[kVector + i], before, bias[kVector + i]));
      const float for_gate = dh[i] * f.by_gate, for_up = dh[i] * f.by_up;
      for_weight += p.weight_on_input ? for_gate * z[i] + for_up * z[kVector + i] : dh[i] * f.value;
      const float factor = p.for_bias ? 1.f : weight;
      dz[i] = for_gate * factor, dz[kVector + i] = for_up * factor, h[i] = f.value * after;
    }
    if (p.out) columns.write<Plain>(static_cast<T*>(p.out) + row * p.out_stride, dz);
    if (!p.for_bias) Vector<T>::rounded(h).template write<Plain>(h_row + at, p.width - at);
  }
  if (p.weight_gradient.data && p.down_bias.data && !p.weight_on_input)
    for_weight += dy_times_bias<T>(p, token, expert);
  if (!p.weight_gradient.data) return;
  const int own_slot = slot();
  for_weight = warp_sum(for_weight);
  if (lane == 0) write_float(p.weight_gradient, own_slot, for_weight);
}

// Eight lanes for each slot.
__global__ void __launch_bounds__(32 * kWarps) slot_totals(const SlotTotals p) {
  const uint32_t slot = blockIdx.x * (4 * kWarps) + threadIdx.x / 8;
  launch_dependents();
  grid_dependency_wait();
  const int64_t row = slot < p.slots ? p.row[slot] : -1;
  float total = 0.f;
  for (int i = threadIdx.x % 8; i < p.count && row >= 0; i += 8)
    total += p.parts[row * p.count + i];
  total = sum_of_lanes<8>(total);
  if (slot < p.slots && threadIdx.x % 8 == 0) write_float(p.out, slot, total);
}

}  // namespace

void add_slot_totals(const SlotTotals& p, Plan& plan) {
  plan.add("slot_totals", slot_totals,
           {.blocks = ceil_div(unsigned(p.slots), 4 * kWarps), .threads = 32 * kWarps, .pdl = true},
           p);
}

void add_activation_gradient(const ActivationGradient& p, Plan& plan) {
  if (p.slots == 0) return;
  const bool plain = p.width % kVector == 0 && p.activation.is_common() &&
                     !p.activation.interleaved && !p.bias.data;
  const Grid grid{
      .blocks = ceil_div(unsigned(p.slots), kWarps), .threads = 32 * kWarps, .pdl = true};
  with_16_bit_type(p.dtype, [&]<class T>() {
    plain ? plan.add("activation_gradient", activation_gradient<T, true>, grid, p)
          : plan.add("activation_gradient", activation_gradient<T, false>, grid, p);
  });
}

}  // namespace gmg
