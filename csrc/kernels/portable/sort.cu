// A stable counting sort of a layer's slots by expert.
//
// Slots come in sections of 4,096, and a first kernel counts each section's, if there are several.
// Then each block counts a whole section but places only a few warps' slots, since one SM is slow
// at scattered stores. A slot's row is the number of slots of lower experts, plus that of its own
// expert's in earlier sections, in earlier warps and earlier in its warp.
//
// That code is long, and takes 5 us however few the slots. So a few tokens have a kernel of their
// own.

#include <algorithm>

#include "kernels/rows.h"
#include "kernels/shared/device/bits.cuh"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/select.cuh"

namespace gmg {
namespace {

constexpr int kWarps = 32, kThreads = 32 * kWarps, kEach = kSortSection / kThreads;
constexpr int kPlacers = 4;  // with fewer, the blocks for 8,192 tokens take two waves
// With more sections, adding up their counts in every block costs more than a kernel that does it.
constexpr int kMaxSummed = 32;
constexpr int kFewThreads = 8 * 32;

__device__ __forceinline__ uint32_t slot_at(int i) {
  return blockIdx.x * kSortSection + threadIdx.x / 32 * (32 * kEach) + 32 * i + threadIdx.x % 32;
}

// The dtype is tested outside the loop, so that the loads go out together.
__device__ __forceinline__ void read_experts(const SlotSource& source, int (&experts)[kEach]) {
  const uint32_t slots = source.tokens * source.rule.top_k;
  int64_t ids[kEach];
  const auto read_all = [&]<class T>(T) {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      ids[i] = slot_at(i) < slots ? static_cast<const T*>(source.ids.data)[slot_at(i)] : -1;
  };
  source.ids.dtype == DType::kInt32 ? read_all(int32_t{}) : read_all(int64_t{});
#pragma unroll
  for (int i = 0; i < kEach; ++i) experts[i] = local_expert(source, ids[i]);
}

__global__ void __launch_bounds__(kThreads)
    count_slots(const __grid_constant__ SlotSource source, int* section_counts) {
  __shared__ int counts[kMaxExperts];
  const int experts = source.local_experts;
  for (int e = threadIdx.x; e < experts; e += kThreads) counts[e] = 0;
  launch_dependents();
  grid_dependency_wait();
  int own[kEach];
  read_experts(source, own);
  __syncthreads();
#pragma unroll
  for (int expert : own) {
    if (expert >= 0) atomicAdd(counts + expert, 1);
  }
  __syncthreads();
  for (int e = threadIdx.x; e < experts; e += kThreads)
    section_counts[int64_t{blockIdx.x} * experts + e] = counts[e];
}

// Turns the sections' counts into sums over the earlier sections, and leaves the totals in
// `counts`.
__global__ void sum_sections(const SortedRows rows, int experts, int sections) {
  const int e = blockIdx.x * blockDim.x + threadIdx.x;
  launch_dependents();
  grid_dependency_wait();
  if (e >= experts) return;
  int total = 0;
  for (int first = 0; first < sections; first += 16) {
    int* own = rows.section_counts + int64_t{first} * experts + e;
    int counts[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) counts[i] = first + i < sections ? own[i * experts] : 0;
#pragma unroll
    for (int i = 0; i < 16; total += counts[i++]) {
      if (first + i < sections) own[i * experts] = total;
    }
  }
  rows.counts[e] = total;
}

// By one block.
__device__ __forceinline__ void clear(int* counters, int count) {
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += blockDim.x) counters[i] = 0;
}

// By the whole grid. They follow the `routed` rows.
__device__ __forceinline__ void place_shared_slots(const SlotSource& source, const SortedRows& rows,
                                                   int routed) {
  const int first = (blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x,
            expert = source.local_experts;
#pragma unroll 1
  for (int token = first; token < source.tokens; token += gridDim.y * gridDim.x * blockDim.x) {
    rows.row[source.routed_slots() + token] = routed + token;
    rows.token[routed + token] = token, rows.weight[routed + token] = 1.f;
  }
  if (first > 0) return;
  rows.counts[expert] = source.tokens, rows.ends[expert] = routed + source.tokens;
}

__global__ void __launch_bounds__(kThreads)
    place_slots(const __grid_constant__ SlotSource source, const SortedRows rows, Divisor top_k) {
  // [kPlacers + 2, experts]: of the warps before those that place, of each of those, and of the
  // later ones.
  extern __shared__ int counters[];
  __shared__ int of_warp[kWarps];
  const int experts = source.local_experts, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int set = min(max(warp + 1 - kPlacers * int(blockIdx.y), 0), kPlacers + 1),
            sections = gridDim.x;
  const bool places = set > 0 && set <= kPlacers;
  int* own_set = counters + set * experts;
  for (int i = threadIdx.x; i < (kPlacers + 2) * experts; i += kThreads) counters[i] = 0;
  __syncthreads();
  launch_dependents();
  grid_dependency_wait();

  int own[kEach], rank[kEach] = {};
  float weights[kEach] = {};
  const uint32_t slots = source.routed_slots();
  const auto read_weights = [&]<class T>(T) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (places && slot_at(i) < slots)
        weights[i] = static_cast<const T*>(source.weights.data)[slot_at(i)];
    }
  };
  const DType dtype = source.weights.dtype;
  dtype == DType::kFloat32   ? read_weights(float{})
  : dtype == DType::kFloat16 ? read_weights(__half{})
                             : read_weights(__nv_bfloat16{});
  read_experts(source, own);
  if (places) {
    uint32_t peers[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) peers[i] = __match_any_sync(~0u, own[i]);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int before = __popc(peers[i] & ((1u << lane) - 1));
      if (own[i] >= 0) rank[i] = own_set[own[i]] + before;
      __syncwarp();
      if (own[i] >= 0 && before == 0) own_set[own[i]] = rank[i] + __popc(peers[i]);
      __syncwarp();
    }
  } else {
#pragma unroll
    for (int expert : own) {
      if (expert >= 0) atomicAdd(own_set + expert, 1);
    }
  }

  int so_far = 0;
  for (int first = 0; first < experts; first += kThreads) {
    const int e = first + threadIdx.x;
    int total = 0, earlier = 0;
    if (e < experts && sections > kMaxSummed) {
      total = __ldcg(rows.counts + e),
      earlier = __ldcg(rows.section_counts + int64_t{blockIdx.x} * experts + e);
    } else if (e < experts && sections > 1) {
#pragma unroll 8
      for (int section = 0; section < sections; ++section) {
        const int count = __ldcg(rows.section_counts + section * experts + e);
        total += count, earlier += section < blockIdx.x ? count : 0;
      }
    }
    __syncthreads();
    int* counts = counters + e;
    if (e < experts && sections == 1) {
#pragma unroll
      for (int i = 0; i < kPlacers + 2; ++i) total += counts[i * experts];
    }
    const int within_warp = scan_lanes(total, [](int a, int b) { return a + b; });
    if (lane == 31) of_warp[warp] = within_warp;
    __syncthreads();
    const int end = so_far + __reduce_add_sync(~0u, lane < warp ? of_warp[lane] : 0) + within_warp;
    so_far += __reduce_add_sync(~0u, of_warp[lane]);
    if (e >= experts) continue;
    int start = end - total + earlier + counts[0];
#pragma unroll
    for (int i = 1; i <= kPlacers; ++i) {
      const int count = counts[i * experts];
      counts[i * experts] = start, start += count;
    }
    if (blockIdx.x + blockIdx.y > 0) continue;
    rows.ends[e] = end;
    if (sections <= kMaxSummed) rows.counts[e] = total;
  }
  if (blockIdx.x + blockIdx.y == 0) clear(rows.counters, rows.counter_count);
  if (source.shared) place_shared_slots(source, rows, so_far);
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (!places || slot_at(i) >= slots) return;
    const int row = rows.row[slot_at(i)] = own[i] < 0 ? -1 : own_set[own[i]] + rank[i];
    if (row >= 0) rows.token[row] = top_k.divide(slot_at(i)), rows.weight[row] = weights[i];
  }
}

// A warp for each token. Then a thread for each slot, and for each expert, counts the slots before
// it.
__global__ void __launch_bounds__(kFewThreads, 1)
    place_few_slots(const __grid_constant__ SlotSource source, const SortedRows rows) {
  extern __shared__ __align__(16) uint8_t selection[];
  __shared__ uint32_t experts[kFewThreads];  // an empty slot's is the largest
  const int token = threadIdx.x / 32, top_k = source.rule.top_k, slots = source.routed_slots();
  const int slot = token * top_k + threadIdx.x % 32;
  const bool exists = token < source.tokens && threadIdx.x % 32 < top_k;
  launch_dependents();
  grid_dependency_wait();
  Choice own{-1};
  if (token < source.tokens)
    own = route_token(source, token, selection + token * source.rule.selection_bytes());
  if (exists) experts[slot] = own.expert;
  const int routed = __syncthreads_count(exists && own.expert >= 0);
  if (exists) {
    int row = 0;
#pragma unroll 8
    for (int other = 0; other < slots; ++other)
      row += experts[other] < uint32_t(own.expert + (other < slot));
    rows.row[slot] = own.expert < 0 ? -1 : row;
    if (own.expert >= 0) rows.token[row] = token, rows.weight[row] = own.weight;
  }
#pragma unroll 1
  for (uint32_t e = threadIdx.x; e < source.local_experts; e += kFewThreads) {
    int end = 0, count = 0;
#pragma unroll 8
    for (int other = 0; other < slots; ++other)
      end += experts[other] <= e, count += experts[other] == e;
    rows.ends[e] = end, rows.counts[e] = count;
  }
  clear(rows.counters, rows.counter_count);
  if (source.shared) place_shared_slots(source, rows, routed);
}

__global__ void clear_counters(int* counters, int count) {
  launch_dependents();
  clear(counters, count);
}

}  // namespace

void add_zeros(int* counters, int count, Plan& plan) {
  plan.add("clear_counters", clear_counters, {.blocks = 1, .threads = kFewThreads}, counters,
           count);
}

void add_sort(const SlotSource& source, const SortedRows& rows, bool pdl, Plan& plan) {
  if (are_few(source)) {
    const int bytes = source.logits ? source.tokens * source.rule.selection_bytes() : 0;
    return plan.add("place_few_slots", place_few_slots,
                    {.blocks = 1, .threads = kFewThreads, .shared_bytes = bytes, .pdl = pdl},
                    source, rows);
  }
  const int experts = source.local_experts;
  const int64_t slots = std::max(source.tokens * source.rule.top_k, 1);
  const int sections = ceil_div(slots, kSortSection),
            parts = std::min<int64_t>(ceil_div(slots, 32 * kPlacers * kEach), kWarps / kPlacers);
  if (sections > 1) {
    plan.add("count_slots", count_slots, {.blocks = sections, .threads = kThreads, .pdl = pdl},
             source, rows.section_counts);
  }
  if (sections > kMaxSummed) {
    plan.add("sum_sections", sum_sections, {.blocks = experts / 64 + 1, .threads = 64, .pdl = true},
             rows, experts, sections);
  }
  plan.add("place_slots", place_slots,
           {.blocks = Blocks(sections, parts),
            .threads = kThreads,
            .shared_bytes = 4 * (kPlacers + 2) * experts,
            .pdl = pdl || sections > 1},
           source, rows, Divisor(std::max(source.rule.top_k, 1)));
}

}  // namespace gmg
