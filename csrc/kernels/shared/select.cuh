// One warp picks one token's experts. docs/reference/routing.md states the rule.
#pragma once

#include <cfloat>

#include "kernels/routing.h"
#include "kernels/shared/device/array.cuh"
#include "kernels/shared/device/bits.cuh"
#include "kernels/shared/device/sync.cuh"
#include "kernels/skinny_gemm.h"

namespace gmg {

// What lane j < top_k knows of the token's j-th place.
struct Choice {
  int expert = 0;
  float weight = 0.f;
};

namespace selection {

// Keys order as their values do, with NaN as minus infinity. No value has the key 0.
__device__ __forceinline__ uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(fmaxf(value, -INFINITY) + 0.f);
  return bits ^ (static_cast<int>(bits) >> 31 | 0x80000000);
}

__device__ __forceinline__ float value_of(uint32_t key) {
  return __uint_as_float(key ^ (static_cast<int>(~key) >> 31 | 0x80000000));
}

// Choice values, and groups' sums of two, that lie this close may be in the wrong order in FP32.
// Without a selection bias the logits stand in for them, and their order is exact.
__device__ __forceinline__ float margin_at(const RoutingRule& rule, float value) {
  return rule.selection_bias.data ? 0x1p-21f * (1.f + fabsf(value)) : 0.f;
}

// Eight of this lane's values, from `first` on. Those past the end are `absent`.
struct Batch {
  float value[8];

  template <int Step = 32>
  __device__ __forceinline__ static Batch read(const Array& array, int64_t start, int first,
                                               int count, float absent = 0.f) {
    Batch batch{};
    if (!array.data) return batch;
    // The dtype is tested outside the loops, so that the loads go out together.
    const auto read_all = [&]<class T>(T) {
      const T* from = static_cast<const T*>(array.data) + start + first;
      T given[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) given[i] = Step * i < count - first ? from[Step * i] : T(absent);
#pragma unroll
      for (int i = 0; i < 8; ++i) batch.value[i] = given[i];
    };
    if (array.dtype == DType::kFloat32) {
      read_all(float{});
    } else if (array.dtype == DType::kBFloat16) {
      read_all(__nv_bfloat16{});
    } else {
      read_all(__half{});
    }
    return batch;
  }
};

// Leaves each expert's score in `scores` and the key of its choice value in `keys`.
__device__ __forceinline__ void score(const RoutingRule& rule, const Array& logits, int64_t token,
                                      float* scores, uint32_t* keys) {
  const int experts = rule.experts, lane = threadIdx.x % 32, padded = round_up(experts, 32);
  const bool biased = rule.selection_bias.data;
  float largest = -INFINITY;
#pragma unroll 1
  for (int first = lane; first < padded; first += 256) {
    const Batch logit = Batch::read(logits, token * experts, first, experts, -INFINITY);
    const Batch bias = Batch::read(rule.logit_bias, 0, first, experts);
    const Batch selection_bias = Batch::read(rule.selection_bias, 0, first, experts);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int e = first + 32 * i;
      const float value = logit.value[i] + bias.value[i];
      largest = fmaxf(largest, value);
      if (e >= padded) continue;
      scores[e] = value;
      keys[e] = biased ? __float_as_uint(selection_bias.value[i]) : e < experts ? key_of(value) : 0;
    }
  }

  // Rewrites the scores in batches of eight, which a lone warp needs to hide latency.
  const auto transform = [&](bool last, auto function) {
#pragma unroll 1
    for (int first = lane; first < padded; first += 256) {
      float value[8], bias[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int e = min(first + 32 * i, padded - 32 + lane);
        value[i] = function(scores[e], first + 32 * i < experts),
        bias[i] = __uint_as_float(keys[e]);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int e = first + 32 * i;
        if (e < padded) scores[e] = value[i];
        if (e < padded && last && biased) keys[e] = e < experts ? key_of(value[i] + bias[i]) : 0;
      }
    }
  };
  if (rule.scoring == Scoring::kSoftmax) {
    largest = value_of(__reduce_max_sync(~0u, key_of(largest)));
    float total = 0.f;
    transform(false, [&](float logit, bool real) {
      const float share = __expf(logit - largest);
      total += real ? share : 0.f;
      return share;
    });
    const float inverse = 1.f / warp_sum(total);
    transform(true, [&](float share, bool) { return share * inverse; });
  } else if (rule.scoring == Scoring::kSigmoid) {
    transform(true, [](float logit, bool) { return __fdividef(1.f, 1.f + __expf(-logit)); });
  } else {
#pragma unroll 2  // long code, which whole batches would multiply
    for (int e = lane; e < padded; e += 32) {
      scores[e] = sqrtf(scores[e] > 20.f ? scores[e] : log1pf(expf(scores[e])));
    }
    transform(true, [](float score, bool) { return score; });
  }
}

// The two largest keys of a group.
struct BestTwo {
  uint32_t best = 0, second = 0;

  __device__ void add(uint32_t key) { second = max(second, min(best, key)), best = max(best, key); }

  // Over each group of `lanes` adjacent lanes, a power of two.
  __device__ void merge(int lanes) {
    for (int distance = 1; distance < lanes; distance *= 2) {
      const uint32_t other = __shfl_xor_sync(~0u, best, distance);
      second = max(second, __shfl_xor_sync(~0u, second, distance));
      add(other);
    }
  }

  __device__ uint32_t worth(const RoutingRule& rule) const {
    return rule.selection_bias.data && rule.group_size > 1
               ? key_of(value_of(best) + value_of(second))
               : best;
  }
};

// A choice value or a group's worth, for where FP32 cannot tell two apart.
struct Exact {
  double value = -INFINITY;
  float logit = 0.f;  // decides where the scores saturate in FP64 too

  __device__ bool operator>(const Exact& other) const {
    return value > other.value || (value == other.value && isfinite(value) && logit > other.logit);
  }
};

// Takes the best experts, or groups, out of their keys in shared memory.
struct Ranker {
  const RoutingRule& rule;
  const Array& logits;
  const int64_t token;
  const float* scores;
  const bool sigmoid = rule.scoring == Scoring::kSigmoid;

  __device__ __forceinline__ Exact choice_of(int e) const {
    const float logit =
        read_float(logits, token * rule.experts + e) + read_float_or(rule.logit_bias, e, 0.f);
    const double score =
        sigmoid && logit > 0.f ? 1. - __fdividef(1.f, 1.f + __expf(logit)) : scores[e];
    return {fmax(score + read_float(rule.selection_bias, e), double{-INFINITY}), logit};
  }

  // Of `size` adjacent experts.
  __device__ __forceinline__ Exact worth_of(int first, int size) const {
    Exact best, second;
#pragma unroll 1
    for (int e = first; e < first + size; ++e) {
      const Exact own = choice_of(e);
      if (own > second) second = own > best ? best : own;
      if (own > best) best = own;
    }
    if (size == 1) return best;
    // The logit of one score that is as far from saturation as these two together.
    const float sign = sigmoid && second.logit > 0.f && best.logit > 0.f ? -1.f : 1.f,
                larger = fmaxf(sign * best.logit, sign * second.logit);
    return {fmax(best.value + second.value, double{-INFINITY}),
            sign * (larger + __logf(1.f + __expf(-fabsf(best.logit - second.logit))))};
  }

  // The best of those whose keys are at least `least`.
  __device__ __forceinline__ uint32_t settle(const uint32_t* keys, int count, int size,
                                             uint32_t least) const {
    Exact best;
    uint32_t winner = ~0u;
    const auto offer = [&](const Exact& own, uint32_t index) {
      if (own > best || (index < winner && !(best > own))) best = own, winner = index;
    };
#pragma unroll 1
    for (int i = threadIdx.x % 32; i < count; i += 32) {
      if (keys[i] >= least) offer(worth_of(i * size, size), i);
    }
#pragma unroll 1
    for (int distance = 16; distance > 0; distance /= 2) {
      offer(
          {__shfl_xor_sync(~0u, best.value, distance), __shfl_xor_sync(~0u, best.logit, distance)},
          __shfl_xor_sync(~0u, winner, distance));
    }
    return __shfl_sync(~0u, winner, 0);
  }

  // Each of `count` keys stands for `size` experts. Zeroes the `places` best, and gives lane j the
  // j-th of them.
  __device__ __forceinline__ int take_best(uint32_t* keys, int count, int size, int places) const {
    const int lane = threadIdx.x % 32;
    int chosen = 0;
#pragma unroll 1
    for (int place = 0; place < places; ++place) {
      BestTwo own;
      uint32_t index = 0;
#pragma unroll 4
      for (int i = lane; i < count; i += 32) {
        if (keys[i] > own.best) index = i;
        own.add(keys[i]);
      }
      const uint32_t best = __reduce_max_sync(~0u, own.best);
      uint32_t winner = __reduce_min_sync(~0u, own.best == best ? index : ~0u);
      if (rule.selection_bias.data) {
        const uint32_t least = key_of(value_of(best) - margin_at(rule, value_of(best)));
        if (__any_sync(~0u, (index == winner && own.best == best ? own.second : own.best) >= least))
          winner = settle(keys, count, size, least);
      }
      if (winner % 32 == lane) keys[winner] = 0;
      if (lane == place) chosen = winner;
    }
    return chosen;
  }

  // Zeroes the keys of experts outside the best groups. Four lanes share a group.
  __device__ __forceinline__ void drop_groups(uint32_t* keys, uint32_t* group_keys) const {
    const int lane = threadIdx.x % 32, size = rule.group_size;
#pragma unroll 1
    for (int first = 0; first < rule.groups; first += 8) {
      const int group = min(first + lane / 4, rule.groups - 1);
      BestTwo two;
#pragma unroll 4
      for (int i = lane % 4; i < size; i += 4) two.add(keys[group * size + i]);
      two.merge(4);
      if (lane % 4 == 0 && first + lane / 4 < rule.groups) group_keys[group] = two.worth(rule);
    }
    __syncwarp();
    take_best(group_keys, rule.groups, size, rule.top_groups);
    __syncwarp();
#pragma unroll 1
    for (int group = lane / 4; group < rule.groups; group += 8) {
      if (group_keys[group] == 0) continue;
#pragma unroll 4
      for (int i = lane % 4; i < size; i += 4) keys[group * size + i] = 0;
    }
    __syncwarp();
  }
};

// Both ways to rank leave the scores at the start of `memory`, and give lane j the j-th best
// expert. This one takes any rule.
__device__ __forceinline__ int rank_in_memory(const RoutingRule& rule, const Array& logits,
                                              int64_t token, void* memory) {
  const int padded = round_up(rule.experts, 32);
  float* scores = static_cast<float*>(memory);
  uint32_t* keys = static_cast<uint32_t*>(memory) + padded;
  score(rule, logits, token, scores, keys);
  __syncwarp();
  const Ranker ranker{rule, logits, token, scores};
  if (rule.top_groups < rule.groups) ranker.drop_groups(keys, keys + padded);
  return ranker.take_best(keys, padded, 1, rule.top_k);
}

// Whether each lane can hold `Count` adjacent experts, and each group is 1, 2, 4, ... whole lanes.
template <int Count>
__device__ __forceinline__ bool fits_registers(const RoutingRule& rule) {
  const int size = rule.group_size;
  return rule.experts <= 32 * Count && rule.scoring != Scoring::kSqrtSoftplus &&
         (rule.top_groups == rule.groups || (size >= Count && (size & (size - 1)) == 0));
}

// For the common rule, the scores can wait until the winners are known.
__device__ __forceinline__ bool defers_scores(const RoutingRule& rule) {
  return (rule.scoring == Scoring::kSoftmax) & !rule.selection_bias.data &
         (rule.top_groups == rule.groups);
}

// A lane's adjacent experts: eight or 16.
template <int Count>
struct alignas(16) Held {
  float value[Count];

  // Past `count` they are `absent`.
  __device__ __forceinline__ static Held read_any(const Array& array, int64_t start, int count,
                                                  float absent = 0.f) {
    Batch parts[Count / 8];
#pragma unroll
    for (int i = 0; i < Count / 8; ++i)
      parts[i] = Batch::read<1>(array, start, threadIdx.x % 32 * Count + 8 * i, count, absent);
    return bit_cast<Held>(parts);
  }

  // Likewise for logits, which are then minus infinity.
  __device__ __forceinline__ static Held read(const Array& logits, int64_t start, int count) {
    const int first = threadIdx.x % 32 * Count;
    const bool whole = (logits.dtype == DType::kFloat32) & (count % Count == 0) &
                       (reinterpret_cast<uintptr_t>(logits.data) % 16 == 0);
    Held own;
#pragma unroll
    for (float& value : own.value) value = -INFINITY;
    if (whole && first < count)
      own = load<Held>(static_cast<const float*>(logits.data) + start + first);
    return whole ? own : read_any(logits, start, count, -INFINITY);
  }

  __device__ __forceinline__ float warp_max() const {
    float largest = value[0];
#pragma unroll
    for (int i = 1; i < Count; ++i) largest = fmaxf(largest, value[i]);
    return value_of(__reduce_max_sync(~0u, key_of(largest)));
  }
};

// Gives lane j the expert with the j-th largest value, or every lane -1 if it cannot be sure.
//
// A key holds the distance below the largest value, in steps of Count * 2^-21 / gain, and then the
// id. So one reduction finds each place. That takes values within a step of each other for equal,
// which is checked afterwards, as is that none is NaN, no winner lies (96 - 4 * Count) / gain below
// the first, and no place was won by less than the margin.
template <int Count>
__device__ __forceinline__ int best_values(const RoutingRule& rule, const Held<Count>& own,
                                           Held<Count>* all) {
  constexpr uint32_t kIds = 32 * Count;
  const int lane = threadIdx.x % 32, top_k = rule.top_k;
  const float gain = rule.selection_bias.data ? 16.f : 1.f;
  all[lane] = own;
  const float largest = own.warp_max();
  const auto key_at = [](float distance) { return __float_as_uint(distance) * kIds; };
  uint32_t keys[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i)
    keys[i] =
        key_at(fminf(fmaf(largest - own.value[i], gain, 4.f * Count), 127.f)) + Count * lane + i;

  // Keys below `next` are taken, and wrap around to lie behind the others.
  uint32_t next = 0, expert = 0;
#pragma unroll 1
  for (int place = 0; place < top_k; ++place) {
    uint32_t least[] = {keys[0] - next, keys[1] - next};
#pragma unroll
    for (int i = 2; i < Count; ++i) least[i % 2] = min(keys[i] - next, least[i % 2]);
    next += __reduce_min_sync(~0u, min(least[0], least[1])) + 1;
    if (lane == place) expert = (next - 1) % kIds;
  }

  __syncwarp();
  const auto value_at = [&](uint32_t e) { return reinterpret_cast<const float*>(all)[e]; };
  const float value = value_at(expert), last = value_at((next - 1) % kIds);
  const float margin = margin_at(rule, fmaxf(fabsf(largest), fabsf(last)));
  bool wrong =
      (__shfl_down_sync(~0u, value, 1) > value - margin && lane + 1 < top_k) || next > key_at(96.f);
#pragma unroll
  for (int i = 0; i < Count; ++i) wrong |= keys[i] >= next && !(own.value[i] <= last - margin);
  return __any_sync(~0u, wrong) ? -1 : int(expert);
}

// From logits to choice values, with minus infinity for experts that cannot win, and with NaN if it
// cannot be sure which those are.
template <int Count>
__device__ __forceinline__ void score_in_registers(const RoutingRule& rule, Held<Count>& own,
                                                   Held<Count>* scores) {
  const int lane = threadIdx.x % 32;
  const bool biased = rule.selection_bias.data;
  // Without a bias, the logits stand in for the choice values.
  const auto rest =
      biased ? Held<Count>::read_any(rule.selection_bias, 0, rule.experts, -INFINITY) : own;
  if (rule.scoring == Scoring::kSoftmax) {
    const float largest = own.warp_max();
    float total = 0.f;
#pragma unroll
    for (float& value : own.value) total += value = __expf(value - largest);
    total = __fdividef(1.f, warp_sum(total));
#pragma unroll
    for (float& value : own.value) value *= total;
  } else {
#pragma unroll
    for (float& value : own.value) value = __fdividef(1.f, 1.f + __expf(-value));
  }
  scores[lane] = own;
#pragma unroll
  for (int i = 0; i < Count; ++i) own.value[i] = (biased ? own.value[i] : 0.f) + rest.value[i];
  if (rule.top_groups == rule.groups) return;

  const int lanes = rule.group_size / Count;
  BestTwo two;
#pragma unroll
  for (float value : own.value) two.add(key_of(value));
  two.merge(lanes);
  const uint32_t worth = two.worth(rule);
  const uint32_t least = key_of(value_of(worth) - margin_at(rule, value_of(worth)));
  int better = 0, near_or_better = 0;
#pragma unroll 8
  for (int other = 0; other < rule.experts / Count; other += lanes) {
    const uint32_t theirs = __shfl_sync(~0u, worth, other);
    better += theirs + (other + lanes <= lane) > worth, near_or_better += theirs >= least;
  }
  const bool unsure = biased && near_or_better > rule.top_groups;
#pragma unroll
  for (float& value : own.value)
    value = better >= rule.top_groups ? -INFINITY : unsure ? NAN : value;
}

// Several times faster: a lone warp waits for each instruction that depends on the one before.
// Gives -1 in the rare cases that it leaves to the other way. Only eight a lane defer their scores.
template <int Count>
__device__ __forceinline__ int rank_in_registers(const RoutingRule& rule, const Array& logits,
                                                 int64_t token, void* memory) {
  auto own = Held<Count>::read(logits, token * rule.experts, rule.experts);
  if (rule.logit_bias.data) [[unlikely]] {
    const auto bias = Held<Count>::read_any(rule.logit_bias, 0, rule.experts);
#pragma unroll
    for (int i = 0; i < Count; ++i) own.value[i] += bias.value[i];
  }
  // 16 a lane are only for over 256 experts.
  static_assert(2 * 32 * sizeof own <= RoutingRule::min_selection_bytes(Count > 8 ? 257 : 1));
  auto* values = static_cast<Held<Count>*>(memory);
  if (Count > 8 || !defers_scores(rule)) [[unlikely]]
    score_in_registers(rule, own, values), values += 32;
  return best_values(rule, own, values);
}

// All but the most common case. Inlined, its 30 KB would lie ahead of a kernel's hot loops.
inline __device__ __noinline__ int rank_out_of_line(const RoutingRule& rule, const Array logits,
                                                    int64_t token, void* memory) {
  if (rule.experts > 256 && fits_registers<16>(rule)) [[likely]] {
    const int expert = rank_in_registers<16>(rule, logits, token, memory);
    if (expert >= 0) [[likely]]
      return expert;
    __syncwarp();
  }
  return rank_in_memory(rule, logits, token, memory);
}

}  // namespace selection

struct Ranking {
  int expert;       // in lane j, the j-th best
  bool has_scores;  // whether the memory starts with the scores, or still with softmax's logits
};

// `memory` is rule.selection_bytes() of shared memory. The code for `Count` experts a lane is
// inlined; 16 is only for over 256 experts.
template <int Count = 8>
__device__ __forceinline__ Ranking rank_experts(const RoutingRule& rule, const Array& logits,
                                                int64_t token, void* memory) {
  using namespace selection;
  if (fits_registers<Count>(rule)) [[likely]] {
    const int expert = rank_in_registers<Count>(rule, logits, token, memory);
    if (expert >= 0) [[likely]]
      return {expert, Count > 8 || !defers_scores(rule)};
    __syncwarp();
  }
  return {rank_out_of_line(rule, logits, token, memory), true};
}

// The weights of the experts that rank_experts gave, from the memory that it left.
__device__ __forceinline__ float weight_of(const RoutingRule& rule, const Ranking& ranking,
                                           const void* memory) {
  const int lane = threadIdx.x % 32;
  __syncwarp();
  float weight = static_cast<const float*>(memory)[ranking.expert];
  if (!ranking.has_scores) {
    const float largest = __shfl_sync(~0u, weight, 0);
    weight = __expf(weight - largest);
    if (!rule.renormalize) {
      float total = 0.f;
#pragma unroll
      for (float logit : static_cast<const selection::Held<8>*>(memory)[lane].value)
        total += __expf(logit - largest);
      weight = __fdividef(weight, warp_sum(total));
    }
  }
  if (lane >= rule.top_k) weight = 0.f;
  if (rule.renormalize) weight = __fdividef(weight, warp_sum(weight) + 1e-20f);
  return weight * (rule.scale * read_float_or(rule.expert_scale, ranking.expert, 1.f));
}

template <int Count = 8>
__device__ __forceinline__ Choice select_experts(const RoutingRule& rule, const Array& logits,
                                                 int64_t token, void* memory,
                                                 bool weighted = true) {
  const Ranking ranking = rank_experts<Count>(rule, logits, token, memory);
  return {ranking.expert, weighted ? weight_of(rule, ranking, memory) : 0.f};
}

// The local expert of an id, or -1 for an empty slot.
__device__ __forceinline__ int local_expert(const SlotSource& slots, int64_t id) {
  if (slots.map_size >= 0) {
    if (id < 0 || id >= slots.map_size) return -1;
    id = read_integer(slots.expert_map, id);
  }
  return id >= 0 && id < slots.local_experts ? id : -1;
}

__device__ __forceinline__ Choice given_choice(const SlotSource& slots, int slot) {
  return {local_expert(slots, read_integer(slots.ids, slot)), read_float(slots.weights, slot)};
}

// One token's places, with local experts, from whichever source the layer has. The lane after them
// gets the shared expert's number.
__device__ __forceinline__ Choice route_token(const SlotSource& slots, int token, void* memory,
                                              bool weighted = true) {
  const int lane = threadIdx.x % 32, top_k = slots.rule.top_k;
  Choice choice{slots.local_experts, 1.f};
  if (slots.logits) {
    const Array logits(const_cast<float*>(slots.logits), DType::kFloat32);
    const Choice chosen = select_experts(slots.rule, logits, token, memory, weighted);
    if (lane < top_k) choice = {local_expert(slots, chosen.expert), chosen.weight};
  } else if (lane < top_k) {
    choice = given_choice(slots, token * top_k + lane);
  }
  return choice;
}

}  // namespace gmg
