// From hidden states to each token's experts: the router's GEMM, and selection.
#pragma once

#include <string>

#include "common/array.h"
#include "common/gpu_spec.h"
#include "common/math.h"

namespace gmg {

inline constexpr int kMaxExperts = 4096, kMaxTopK = 32;

// Memory in which to set every bit, in chunks of 16 bytes; see kernels/shared/device/sentinel.cuh.
struct Sentinel {
  void* data;
  uint32_t chunks;
};

// Where no router kernel does it. The next kernel may start early.
void launch_sentinel(const Sentinel& sentinel, const Stream& stream);

// out [tokens, experts] = x [tokens, k] * weight [experts, k]^T
struct RouterProblem {
  const void *x, *weight;
  DType dtype;
  Array out;
  int tokens, experts, k;
  Sentinel sentinel{};  // for the layer's next kernel
  int batch = tokens;   // of which these tokens are a chunk; the order of the sums depends on it
};

// These kernels need K to be a multiple of 8.
struct RouterKernel {
  std::string name;
  int tokens, experts;  // what one block, or one cluster, computes
  int max_tokens;
  double extra_microseconds;  // beyond the time that its loads take
  void (*launch)(const RouterProblem&, const Stream&);
  Arch arch = Arch::kSm90;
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
  // each group.
  static constexpr int kMinSelectionBytes = 2048;
  GMG_HOST_DEVICE int selection_bytes() const {
    const int bytes = round_up(4 * (2 * round_up(experts, 32) + groups), 16);
    return bytes > kMinSelectionBytes ? bytes : kMinSelectionBytes;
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

// `early` lets the kernel start before the previous one has ended; see
// kernels/shared/device/launch.cuh.
void launch_select(const SelectProblem& problem, bool pdl, const Stream& stream);

}  // namespace gmg
