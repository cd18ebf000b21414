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

// Eight of this lane's values, from `first` on. Those past the end repeat the last.
struct Batch {
  float value[8];

  template <int Step = 32>
  __device__ __forceinline__ static Batch read(const Array& array, int64_t start, int first,
                                               int count) {
    Batch batch{};
    if (!array.data) return batch;
    // The dtype is tested outside the loops, so that the loads go out together.
    const auto read_all = [&]<class T>(T) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        batch.value[i] =
            static_cast<const T*>(array.data)[start + min(first + Step * i, count - 1)];
      }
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
    const Batch logit = Batch::read(logits, token * experts, first, experts);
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

struct RankingMemory {
  float scores[256];
  uint4 lane_best[8];
  uint64_t candidates[256];
  int order[kMostTopK], count;
};
static_assert(sizeof(RankingMemory) <= RoutingRule::kLeastSelectionBytes);

// Gives lane j the expert with the j-th largest key, without taking `top_k` rounds. The top_k-th
// largest of the lanes' maxima is a bound that every winner reaches and few other keys do, and
// those few are ranked by counting.
__device__ __forceinline__ int best_keys(const uint32_t (&keys)[8], int top_k,
                                         RankingMemory& memory) {
  const int lane = threadIdx.x % 32;
  const uint32_t best = max(max(max(keys[0], keys[1]), max(keys[2], keys[3])),
                            max(max(keys[4], keys[5]), max(keys[6], keys[7])));
  reinterpret_cast<uint32_t*>(memory.lane_best)[lane] = best;
  if (lane == 0) memory.count = 0;
  __syncwarp();
  uint4 better{};
#pragma unroll
  for (const uint4 others : memory.lane_best) {
    better.x += others.x > best, better.y += others.y > best, better.z += others.z > best,
        better.w += others.w > best;
  }
  const bool leads = (better.x + better.y) + (better.z + better.w) < top_k;
  const uint32_t bound = max(__reduce_min_sync(~0u, leads ? best : ~0u), 1u);

  int own = 0;
#pragma unroll
  for (uint32_t key : keys) own += key >= bound;
  uint64_t* next = memory.candidates + shared_add(&memory.count, own);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    // The low word breaks ties in favour of the lower id.
    if (keys[i] >= bound) *next++ = uint64_t{keys[i]} << 32 | uint32_t(~(8 * lane + i));
  }
  __syncwarp();
  const int count = memory.count;
#pragma unroll 1
  for (int index = lane; index < count; index += 32) {
    const uint64_t candidate = memory.candidates[index];
    int rank = 0;
#pragma unroll 1
    for (int first = 0; first < count; first += 16) {
#pragma unroll
      for (int i = 0; i < 16; ++i)
        rank += (first + i < count) & (memory.candidates[first + i] > candidate);
    }
    if (rank < top_k) memory.order[rank] = ~static_cast<uint32_t>(candidate);
  }
  __syncwarp();
  return lane < top_k ? memory.order[lane] : 0;
}

// Several times faster: a lone warp waits for each instruction that depends on the one before.
__device__ __forceinline__ int rank_in_registers(const RoutingRule& rule, const Array& logits,
                                                 int64_t token, void* memory) {
  const int lane = threadIdx.x % 32, first = 8 * lane, real = rule.experts - first;
  Batch score = Batch::read<1>(logits, token * rule.experts, first, rule.experts);
  const Batch bias = Batch::read<1>(rule.logit_bias, 0, first, rule.experts);
  const Batch selection_bias = Batch::read<1>(rule.selection_bias, 0, first, rule.experts);
  float largest = -INFINITY, total = 0.f;
#pragma unroll
  for (int i = 0; i < 8; ++i) largest = fmaxf(largest, score.value[i] += bias.value[i]);
  if (rule.scoring == Scoring::kSoftmax) {
    largest = value_of(__reduce_max_sync(~0u, key_of(largest)));
#pragma unroll
    for (int i = 0; i < 8; ++i)
      total += score.value[i] = i < real ? __expf(score.value[i] - largest) : 0.f;
    total = __fdividef(1.f, warp_sum(total));
#pragma unroll
    for (float& value : score.value) value *= total;
  } else {
#pragma unroll
    for (float& value : score.value) value = __fdividef(1.f, 1.f + __expf(-value));
  }
  uint32_t keys[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    keys[i] = i < real ? key_of(score.value[i] + selection_bias.value[i]) : 0;
    if (i < real) static_cast<float*>(memory)[first + i] = score.value[i];
  }

  if (rule.top_groups < rule.groups) {
    const int lanes = rule.group_size / 8;
    BestTwo two;
#pragma unroll
    for (uint32_t key : keys) two.add(key);
    two.merge(lanes);
    const uint32_t own = two.worth(rule);
    int better = 0;
#pragma unroll 8
    for (int other = 0; other < rule.experts / 8; other += lanes) {
      better += __shfl_sync(~0u, own, other) + (other + lanes <= lane) > own;
    }
#pragma unroll
    for (uint32_t& key : keys) key = better < rule.top_groups ? key : 0;
  }

  return best_keys(keys, rule.top_k, *static_cast<RankingMemory*>(memory));
}

}  // namespace selection

// Gives lane j the j-th best expert. `memory` is rule.selection_bytes() of shared memory.
__device__ __forceinline__ int rank_experts(const RoutingRule& rule, const Array& logits,
                                            int64_t token, void* memory) {
  using namespace selection;
  if (fits_registers(rule)) return rank_in_registers(rule, logits, token, memory);
  return rank_in_memory(rule, logits, token, memory);
}

// The weights of the experts that rank_experts gave, from the memory that it left.
__device__ __forceinline__ float weight_of(const RoutingRule& rule, int expert,
                                           const void* memory) {
  __syncwarp();
  float weight = threadIdx.x % 32 < rule.top_k ? static_cast<const float*>(memory)[expert] : 0.f;
  if (rule.renormalize) weight = __fdividef(weight, warp_sum(weight) + 1e-20f);
  return weight * (rule.scale * read_float_or(rule.expert_scale, expert, 1.f));
}

__device__ __forceinline__ Choice select_experts(const RoutingRule& rule, const Array& logits,
                                                 int64_t token, void* memory,
                                                 bool weighted = true) {
  const int expert = rank_experts(rule, logits, token, memory);
  return {expert, weighted ? weight_of(rule, expert, memory) : 0.f};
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
