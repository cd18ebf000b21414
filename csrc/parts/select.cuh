// One warp picks one token's experts. docs/routing.md states the rule.
#pragma once

#include <cfloat>

#include "core/expert_gemm.h"
#include "core/routing.h"
#include "device/array.cuh"
#include "device/bits.cuh"
#include "device/sync.cuh"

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
      if (e < padded) scores[e] = value, keys[e] = __float_as_uint(selection_bias.value[i]);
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
        if (e < padded && last) keys[e] = e < experts ? key_of(value[i] + bias[i]) : 0;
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

  // Over each run of `lanes` lanes, a power of two.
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

// Zeroes the keys of experts outside the best groups.
__device__ __forceinline__ void drop_groups(const RoutingRule& rule, uint32_t* keys,
                                            uint32_t* group_keys) {
  const int lane = threadIdx.x % 32, size = rule.group_size;
  __syncwarp();
  // Four lanes share a group.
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
#pragma unroll 1
  for (int group = lane / 4; group < rule.groups; group += 8) {
    const uint32_t own = group_keys[group];
    int better = 0;
#pragma unroll 4
    for (int other = 0; other < rule.groups; ++other)
      better += group_keys[other] + (other < group) > own;
    if (better < rule.top_groups) continue;
#pragma unroll 4
    for (int i = lane % 4; i < size; i += 4) keys[group * size + i] = 0;
  }
  __syncwarp();
}

// Both ways to rank leave the scores at the start of `memory`, and give lane j the j-th best
// expert. This one takes any rule. Inlined, its 30 KB would lie ahead of a kernel's hot loops.
inline __device__ __noinline__ int rank_in_memory(const RoutingRule& rule, const Array logits,
                                                  int64_t token, void* memory) {
  const int lane = threadIdx.x % 32, padded = round_up(rule.experts, 32);
  float* scores = static_cast<float*>(memory);
  uint32_t* keys = static_cast<uint32_t*>(memory) + padded;
  score(rule, logits, token, scores, keys);
  if (rule.top_groups < rule.groups) drop_groups(rule, keys, keys + padded);

  int chosen = 0;
#pragma unroll 1
  for (int place = 0; place < rule.top_k; ++place) {
    uint32_t best = 0, expert = 0;
#pragma unroll 4
    for (int e = lane; e < padded; e += 32) {
      if (const uint32_t key = keys[e]; key > best) best = key, expert = e;
    }
    const bool wins = best == __reduce_max_sync(~0u, best);
    const uint32_t winner = __reduce_min_sync(~0u, wins ? expert : ~0u);
    if (winner % 32 == lane) keys[winner] = 0;
    if (lane == place) chosen = winner;
  }
  return chosen;
}

// Whether each lane can hold eight adjacent experts, and each group is 1, 2, 4, ... whole lanes.
__device__ __forceinline__ bool fits_registers(const RoutingRule& rule) {
  const int size = rule.group_size;
  return rule.experts <= 256 && rule.scoring != Scoring::kSqrtSoftplus &&
         (rule.top_groups == rule.groups || (size >= 8 && (size & (size - 1)) == 0));
}

// Softmax keeps the order of the logits, so unless the rule adds to the scores they can wait.
__device__ __forceinline__ bool ranks_logits(const RoutingRule& rule) {
  return (rule.scoring == Scoring::kSoftmax) & !rule.selection_bias.data &
         (rule.top_groups == rule.groups);
}

// A lane's eight adjacent experts.
struct alignas(16) Eight {
  float value[8];

  // Past `count` they are minus infinity.
  __device__ __forceinline__ static Eight read(const Array& logits, int64_t start, int count) {
    const int first = threadIdx.x % 32 * 8;
    const bool whole = (logits.dtype == DType::kFloat32) & (count % 8 == 0) &
                       (reinterpret_cast<uintptr_t>(logits.data) % 16 == 0);
    Eight own;
#pragma unroll
    for (float& value : own.value) value = -INFINITY;
    if (whole && first < count)
      own = load<Eight>(static_cast<const float*>(logits.data) + start + first);
    return whole ? own : bit_cast<Eight>(Batch::read<1>(logits, start, first, count, -INFINITY));
  }

  __device__ __forceinline__ float warp_max() const {
    float largest = value[0];
#pragma unroll
    for (int i = 1; i < 8; ++i) largest = fmaxf(largest, value[i]);
    return value_of(__reduce_max_sync(~0u, key_of(largest)));
  }
};

// Gives lane j the expert with the j-th largest value, or every lane -1 if it cannot be sure.
//
// A key holds the distance below the largest value, in steps of 2^-18 / gain, and then the id. So
// one reduction finds each place. That takes values within a step of each other for equal, which is
// checked afterwards, as is that none is NaN and no winner lies 64 / gain below the first.
__device__ __forceinline__ int best_values(const Eight& own, float gain, int top_k, Eight* all) {
  const int lane = threadIdx.x % 32;
  all[lane] = own;
  const float largest = own.warp_max();
  const auto key_at = [](float distance) { return __float_as_uint(distance) << 8; };
  uint32_t keys[8];
#pragma unroll
  for (int i = 0; i < 8; ++i)
    keys[i] = key_at(fminf(fmaf(largest - own.value[i], gain, 32.f), 127.f)) + 8 * lane + i;

  // Keys below `next` are taken, and wrap around to lie behind the others.
  uint32_t next = 0, expert = 0;
#pragma unroll 1
  for (int place = 0; place < top_k; ++place) {
    uint32_t least[] = {keys[0] - next, keys[1] - next};
#pragma unroll
    for (int i = 2; i < 8; ++i) least[i % 2] = min(keys[i] - next, least[i % 2]);
    next += __reduce_min_sync(~0u, min(least[0], least[1])) + 1;
    if (lane == place) expert = (next - 1) % 256;
  }

  __syncwarp();
  const auto value_at = [&](uint32_t e) { return reinterpret_cast<const float*>(all)[e]; };
  const float value = value_at(expert), last = value_at((next - 1) % 256);
  bool wrong = (__shfl_down_sync(~0u, value, 1) > value && lane + 1 < top_k) || next > key_at(96.f);
#pragma unroll
  for (int i = 0; i < 8; ++i) wrong |= keys[i] >= next && !(own.value[i] <= last);
  return __any_sync(~0u, wrong) ? -1 : int(expert);
}

// From logits to choice values, with minus infinity for experts that cannot win.
__device__ __forceinline__ void score_in_registers(const RoutingRule& rule, Eight& own,
                                                   Eight* scores) {
  const int lane = threadIdx.x % 32, real = rule.experts - 8 * lane;
  const Batch bias = Batch::read<1>(rule.selection_bias, 0, 8 * lane, rule.experts);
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
  for (int i = 0; i < 8; ++i) own.value[i] = i < real ? own.value[i] + bias.value[i] : -INFINITY;
  if (rule.top_groups == rule.groups) return;

  const int lanes = rule.group_size / 8;
  BestTwo two;
#pragma unroll
  for (float value : own.value) two.add(key_of(value));
  two.merge(lanes);
  const uint32_t worth = two.worth(rule);
  int better = 0;
#pragma unroll 8
  for (int other = 0; other < rule.experts / 8; other += lanes)
    better += __shfl_sync(~0u, worth, other) + (other + lanes <= lane) > worth;
#pragma unroll
  for (float& value : own.value) value = better < rule.top_groups ? value : -INFINITY;
}

// Several times faster: a lone warp waits for each instruction that depends on the one before.
// Gives -1 in the rare cases that it leaves to the other way.
__device__ __forceinline__ int rank_in_registers(const RoutingRule& rule, const Array& logits,
                                                 int64_t token, void* memory) {
  const int first = threadIdx.x % 32 * 8;
  Eight own = Eight::read(logits, token * rule.experts, rule.experts);
  if (rule.logit_bias.data) [[unlikely]] {
    const Batch bias = Batch::read<1>(rule.logit_bias, 0, first, rule.experts);
#pragma unroll
    for (int i = 0; i < 8; ++i) own.value[i] += bias.value[i];
  }
  static_assert(2 * 32 * sizeof(Eight) <= RoutingRule::kLeastSelectionBytes);
  Eight* values = static_cast<Eight*>(memory);
  float gain = 1.f;
  if (!ranks_logits(rule)) [[unlikely]]
    score_in_registers(rule, own, values), values += 32, gain = 16.f;
  return best_values(own, gain, rule.top_k, values);
}

}  // namespace selection

struct Ranking {
  int expert;       // in lane j, the j-th best
  bool has_scores;  // whether the memory starts with the scores, or still with softmax's logits
};

// `memory` is rule.selection_bytes() of shared memory.
__device__ __forceinline__ Ranking rank_experts(const RoutingRule& rule, const Array& logits,
                                                int64_t token, void* memory) {
  using namespace selection;
  if (fits_registers(rule)) [[likely]] {
    const int expert = rank_in_registers(rule, logits, token, memory);
    if (expert >= 0) [[likely]]
      return {expert, !ranks_logits(rule)};
    __syncwarp();
  }
  return {rank_in_memory(rule, logits, token, memory), true};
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
      for (float logit : static_cast<const selection::Eight*>(memory)[lane].value)
        total += __expf(logit - largest);
      weight = __fdividef(weight, warp_sum(total));
    }
  }
  if (lane >= rule.top_k) weight = 0.f;
  if (rule.renormalize) weight = __fdividef(weight, warp_sum(weight) + 1e-20f);
  return weight * (rule.scale * read_float_or(rule.expert_scale, ranking.expert, 1.f));
}

__device__ __forceinline__ Choice select_experts(const RoutingRule& rule, const Array& logits,
                                                 int64_t token, void* memory,
                                                 bool weighted = true) {
  const Ranking ranking = rank_experts(rule, logits, token, memory);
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

// One token's places, with local experts, from whichever source the layer has.
__device__ __forceinline__ Choice route_token(const SlotSource& slots, int token, void* memory,
                                              bool weighted = true) {
  const int lane = threadIdx.x % 32, top_k = slots.rule.top_k;
  if (!slots.logits) return lane < top_k ? given_choice(slots, token * top_k + lane) : Choice{};
  const Array logits(const_cast<float*>(slots.logits), DType::kFloat32);
  Choice choice = select_experts(slots.rule, logits, token, memory, weighted);
  choice.expert = local_expert(slots, choice.expert);
  return choice;
}

}  // namespace gmg
