// From hidden states to each token's experts: the router's GEMM, and selection.
#pragma once

#include <cmath>

#include "common/array.h"
#include "common/registry.h"

namespace gmg {

// Memory in which to set every bit, in chunks of 16 bytes; see kernels/shared/device/sentinel.cuh.
struct Sentinel {
  void* data;
  uint32_t chunks;
};

// Where no router kernel does it. The next kernel may use PDL.
void add_sentinel(const Sentinel& sentinel, Plan& plan);

// out [tokens, experts] = x [tokens, k] * weight [experts, k]^T
struct RouterProblem {
  const void *x, *weight;
  DType dtype;
  Array out;
  int tokens, experts, k;
  Sentinel sentinel{};  // for the layer's next kernel
  int batch = tokens;   // of which these tokens are a chunk; the order of the sums depends on it
  bool fp32_weight = false;
  bool batch_invariant = false;  // then it depends on the weight's shape alone
  bool may_start_early = false;  // by PDL, since a layer follows; see router/dot.cu
};

struct RouterKernel : Kernel {
  int max_tokens;
  double extra_microseconds;  // beyond the time that its loads take
  void (*add)(const RouterKernel&, const RouterProblem&, Plan&);
  bool fp32_weight = false;
  // Those of one GPU that have this, for one type of weight, can sum in the same order.
  bool batch_invariant = false;
  bool any_k = false;  // the others need a multiple of 8

  // The bytes that pass through L2 are what differs between the kernels. Without clusters, a tile's
  // all go to one SM.
  double cost(const RouterProblem& p, const GpuSpec& gpu) const {
    if (fp32_weight != p.fp32_weight) return kUnsupported;
    if (p.k % 8 != 0 || p.k == 0) return any_k ? 0 : kUnsupported;
    if (p.batch_invariant && !batch_invariant) return kUnsupported;
    if (p.batch > int64_t{max_tokens} * std::max(128 / p.experts, 1)) return kUnsupported;
    const double tiles = double(ceil_div(p.batch, tokens)) * ceil_div(p.experts, weight_rows);
    const double bytes =
        2. * (std::min(tokens, p.batch) + (1 + fp32_weight) * std::min(weight_rows, p.experts)) *
        p.k;
    // Square tiles take an SM each.
    const double waves = tokens >= 64 && tiles > gpu.sms ? 1.5 : 1;
    return bytes * (gpu.hopper ? waves * tiles / 8e6 : std::ceil(tiles / gpu.sms) / 6e4) +
           extra_microseconds;
  }
};

enum class Scoring : int { kSoftmax, kSigmoid, kSqrtSoftplus };

struct RoutingRule {
  int experts = 0, top_k = 0;
  Scoring scoring = Scoring::kSoftmax;
  bool renormalize = false;
  float scale = 1.f;
  int groups = 1, top_groups = 1, group_size = 0;
  Array expert_scale, selection_bias, logit_bias;

  // The shared memory that one warp selects in: a score and a key for each expert, and a key for
  // each group. Selection in registers has scores and keys for 256 or 512 experts.
  GMG_HOST_DEVICE static constexpr int min_selection_bytes(int experts) {
    return experts > 256 ? 4096 : 2048;
  }
  GMG_HOST_DEVICE int selection_bytes() const {
    const int bytes = round_up(4 * (2 * round_up(experts, 32) + groups), 16),
              least = min_selection_bytes(experts);
    return bytes > least ? bytes : least;
  }
};

struct SelectProblem {
  RoutingRule rule;
  Array logits;
  int tokens;
  float* weights;
  int32_t* ids;
  Prefetch weights_to_come{};
};

void add_select(const SelectProblem& problem, bool pdl, Plan& plan);

}  // namespace gmg
