// Selection for many tokens, and the grouping of a layer's slots by expert.

#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "core/layer.h"
#include "device/launch.cuh"
#include "portable/select.cuh"

namespace gmg {
namespace {

constexpr int kSelectWarps = 2, kGroupThreads = 1024;
constexpr int kMostSelectionBytes = 80 << 10;

// A warp for each token.
__global__ void __launch_bounds__(32 * kSelectWarps) select_tokens(const SelectProblem p) {
  extern __shared__ uint32_t memory[];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, top_k = p.rule.top_k;
  const int64_t token = blockIdx.x * kSelectWarps + warp;
  allow_next_kernel();
  wait_for_previous_kernel();
  if (token >= p.tokens) return;
  const Choice choice =
      select_experts(p.rule, p.logits, token, memory + warp * p.rule.selection_bytes() / 4, top_k);
  if (lane >= top_k) return;
  p.ids[token * top_k + lane] = choice.expert;
  p.weights[token * top_k + lane] = choice.weight;
}

// One block sorts the slots by counting. The order within an expert varies from run to run, which
// no result shows: rows do not mix. With logits, warp t first selects for token t.
__global__ void __launch_bounds__(kGroupThreads)
    group_slots(const SlotSource source, const SlotTable table, int group_rows, int groups) {
  using Scan = cub::BlockScan<uint64_t, kGroupThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  extern __shared__ uint32_t memory[];
  const int experts = source.local_experts, top_k = source.rule.top_k;
  const int thread = threadIdx.x, slots = source.tokens * top_k;
  uint32_t* counts = memory;
  for (int e = thread; e < experts; e += kGroupThreads) counts[e] = 0;
  __syncthreads();
  allow_next_kernel();
  wait_for_previous_kernel();

  // A thread keeps its first slot's expert, and reads those of its later slots again.
  int first_slot = thread, first_expert = -1;
  const auto record = [&](int slot, const Choice& choice) {
    table.expert[slot] = choice.expert, table.weight[slot] = choice.weight;
    if (slot == first_slot) first_expert = choice.expert;
    if (choice.expert >= 0) atomicAdd(counts + choice.expert, 1);
  };
  if (!source.logits) {
    for (int slot = thread; slot < slots; slot += kGroupThreads)
      record(slot, given_choice(source, slot));
  } else if (const int token = thread / 32; token < source.tokens) {
    void* own = memory + experts + token * source.rule.selection_bytes() / 4;
    const Choice choice = route_token(source, token, own, top_k);
    first_slot = token * top_k + thread % 32;
    if (thread % 32 < top_k) record(first_slot, choice);
  }
  __syncthreads();

  // One scan serves both sums: rows in the low word, groups in the high one.
  uint64_t total = 0;
  for (int first = 0; first < experts; first += kGroupThreads) {
    const int e = first + thread;
    const uint32_t rows = e < experts ? counts[e] : 0,
                   own_groups = ceil_div(rows, uint32_t(group_rows));
    uint64_t before, sum;
    if (first > 0) __syncthreads();
    Scan(scan).ExclusiveSum(uint64_t{own_groups} << 32 | rows, before, sum);
    before += total, total += sum;
    if (e < experts) counts[e] = static_cast<uint32_t>(before);
    for (int index = 0; index < own_groups; ++index) {
      table.groups[(before >> 32) + index] = {e, static_cast<int>(before), static_cast<int>(rows),
                                              index};
    }
  }
  for (int unused = (total >> 32) + thread; unused < groups; unused += kGroupThreads)
    table.groups[unused] = {};
  __syncthreads();

  if (first_expert >= 0) table.sorted[atomicAdd(counts + first_expert, 1)] = first_slot;
  for (int slot = thread + kGroupThreads; slot < slots; slot += kGroupThreads) {
    if (const int expert = table.expert[slot]; expert >= 0)
      table.sorted[atomicAdd(counts + expert, 1)] = slot;
  }
}

}  // namespace

void launch_select(const SelectProblem& p, bool early, const Stream& stream) {
  if (p.tokens == 0) return;
  launch<select_tokens>(stream,
                        {.blocks = ceil_div(p.tokens, kSelectWarps),
                         .threads = 32 * kSelectWarps,
                         .shared_bytes = kSelectWarps * p.rule.selection_bytes(),
                         .early = early},
                        p);
}

void launch_grouping(const SlotSource& given, const SlotTable& table, int group_rows, int groups,
                     bool early, const Stream& stream) {
  SlotSource slots = given;
  // Past 16 tokens, one SM takes longer over the selection than another kernel costs.
  if (slots.logits &&
      (slots.tokens > 16 || slots.tokens * slots.rule.selection_bytes() > kMostSelectionBytes)) {
    const Array logits(const_cast<float*>(slots.logits), DType::kFloat32);
    launch_select({slots.rule, logits, slots.tokens, table.weight, table.expert}, early, stream);
    slots.logits = nullptr;
    slots.ids = {table.expert, DType::kInt32}, slots.weights = {table.weight, DType::kFloat32};
    early = true;
  }
  const int selection = slots.logits ? slots.tokens * slots.rule.selection_bytes() : 0;
  launch<group_slots>(stream,
                      {.blocks = 1,
                       .threads = kGroupThreads,
                       .shared_bytes = 4 * slots.local_experts + selection,
                       .early = early},
                      slots, table, group_rows, groups);
}

}  // namespace gmg
