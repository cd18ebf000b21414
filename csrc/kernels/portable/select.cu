// Selection for many tokens, and the grouping of a layer's slots by expert.

#include <algorithm>

#include "kernels/layer.h"
#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/device/prefetch.cuh"
#include "kernels/shared/select.cuh"

namespace gmg {
namespace {

constexpr int kSelectWarps = 2, kMaxGroupThreads = 512;
constexpr int kMaxSelectionBytes = 80 << 10;

// A warp for each token. Code out of line would have to wait behind the prefetched weights.
template <int Count>
__global__ void __launch_bounds__(32 * kSelectWarps, 16)
    select_tokens(const __grid_constant__ SelectProblem p) {
  extern __shared__ __align__(16) uint32_t memory[];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, top_k = p.rule.top_k;
  const int64_t token = blockIdx.x * kSelectWarps + warp;
  launch_dependents();
  grid_dependency_wait();
  if (threadIdx.x == 0) prefetch_share(p.weights_to_come);
  __syncwarp();
  if (token >= p.tokens) return;
  const Choice choice =
      select_experts<Count>(p.rule, p.logits, token, memory + warp * p.rule.selection_bytes() / 4);
  if (lane >= top_k) return;
  p.ids[token * top_k + lane] = choice.expert;
  p.weights[token * top_k + lane] = choice.weight;
}

// One block sorts the slots by counting. The order of the experts, and of the slots within each,
// varies from run to run, which no result shows: rows do not mix. With logits, warp t first selects
// for token t.
__global__ void __launch_bounds__(kMaxGroupThreads, 1)
    group_slots(const __grid_constant__ SlotSource source, const SlotTable table,
                Divisor group_rows, int groups) {
  __shared__ int rows_so_far, groups_so_far;
  extern __shared__ __align__(16) uint32_t memory[];
  const int experts = source.local_experts, top_k = source.rule.top_k;
  const int thread = threadIdx.x, threads = blockDim.x, slots = source.tokens * top_k;
  uint32_t* counts = memory;
  for (int e = thread; e < experts; e += threads) counts[e] = 0;
  const int shared_rows = source.shared * source.tokens,
            shared_groups = group_rows.divide(shared_rows + group_rows.value - 1);
  if (thread == 0) rows_so_far = 0, groups_so_far = shared_groups;
  // The next kernel draws its first work tiles from these counters before it waits.
  if (thread < 2) table.counters[counter::kNextTile + thread] = -1, __threadfence();
  __syncthreads();
  launch_dependents();
#pragma unroll 1
  for (int slot = thread; slot < slots + shared_rows; slot += threads)
    table.counters[counter::kTiles + slot] = -1;
  // The shared expert's groups come first, and its rows last.
#pragma unroll 1
  for (int i = thread; i < shared_rows; i += threads) {
    table.sorted[slots + i] = slots + i;
    if (i < shared_groups) table.groups[i] = {experts, slots, shared_rows, i};
  }
  grid_dependency_wait();

  // A thread keeps its first slot's expert, and reads those of its later slots again.
  int first_slot = thread, first_expert = -1;
  const auto record = [&](int slot, const Choice& choice) {
    table.expert[slot] = choice.expert, table.weight[slot] = choice.weight;
    if (slot == first_slot) first_expert = choice.expert;
    if (choice.expert >= 0) atomicAdd(counts + choice.expert, 1);
  };
  if (!source.logits) {
#pragma unroll 1
    for (int slot = thread; slot < slots; slot += threads) record(slot, given_choice(source, slot));
  } else if (const int token = thread / 32; token < source.tokens) {
    void* own = memory + round_up(experts, 4) + token * source.rule.selection_bytes() / 4;
    const Choice choice = route_token(source, token, own);
    first_slot = token * top_k + thread % 32;
    if (thread % 32 < top_k) record(first_slot, choice);
  }
  __syncthreads();

#pragma unroll 1
  for (int e = thread; e < experts; e += threads) {
    const int rows = counts[e], own_groups = group_rows.divide(rows + group_rows.value - 1);
    if (rows == 0) continue;
    const int first = counts[e] = shared_add(&rows_so_far, rows);
    Group* own = table.groups + shared_add(&groups_so_far, own_groups);
#pragma unroll 1
    for (int index = 0; index < own_groups; ++index) own[index] = {e, first, rows, index};
  }
  __syncthreads();

  if (thread == 0) table.counters[counter::kGroups] = groups_so_far;
#pragma unroll 1
  for (int unused = groups_so_far + thread; unused < groups; unused += threads)
    table.groups[unused] = {};
  if (first_expert >= 0) table.sorted[atomicAdd(counts + first_expert, 1)] = first_slot;
#pragma unroll 1
  for (int slot = thread + threads; slot < slots; slot += threads) {
    if (const int expert = table.expert[slot]; expert >= 0)
      table.sorted[atomicAdd(counts + expert, 1)] = slot;
  }
}

}  // namespace

void add_select(const SelectProblem& p, bool pdl, Plan& plan) {
  if (p.tokens == 0) return;
  const int blocks = ceil_div(p.tokens, kSelectWarps);
  const int spreading = pdl ? spreading_bytes(blocks, plan.gpu) : 0;
  plan.add("select_tokens", p.rule.experts > 256 ? select_tokens<16> : select_tokens<8>,
           {.blocks = blocks,
            .threads = 32 * kSelectWarps,
            .shared_bytes = std::max(kSelectWarps * p.rule.selection_bytes(), spreading),
            .pdl = pdl},
           p);
}

void add_grouping(const SlotSource& given, const SlotTable& table, int group_rows, int groups,
                  bool pdl, Plan& plan) {
  SlotSource slots = given;
  // Past 16 tokens, one SM takes longer over the selection than another kernel costs.
  if (slots.logits &&
      (slots.tokens > 16 || slots.tokens * slots.rule.selection_bytes() > kMaxSelectionBytes)) {
    const Array logits(const_cast<float*>(slots.logits), DType::kFloat32);
    add_select({slots.rule, logits, slots.tokens, table.weight, table.expert}, pdl, plan);
    slots.logits = nullptr;
    slots.ids = {table.expert, DType::kInt32}, slots.weights = {table.weight, DType::kFloat32};
    pdl = true;
  }
  const int selection = slots.logits ? slots.tokens * slots.rule.selection_bytes() : 0;
  const int wanted = slots.tokens * (slots.logits ? 32 : slots.places());
  const int threads =
      std::min(round_up(std::max(wanted, slots.local_experts), 32), kMaxGroupThreads);
  plan.add("group_slots", group_slots,
           {.blocks = 1,
            .threads = threads,
            .shared_bytes = 4 * round_up(slots.local_experts, 4) + selection,
            .pdl = pdl},
           slots, table, Divisor(group_rows), groups);
}

}  // namespace gmg
