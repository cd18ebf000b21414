// The gradient of the routing weights' rule, a warp for each token. Lane j has its j-th place.

#include "kernels/gradient.h"
#include "kernels/shared/device/array.cuh"
#include "kernels/shared/device/bits.cuh"
#include "kernels/shared/device/pdl.cuh"

namespace gmg {
namespace {

constexpr int kWarps = 8;

__global__ void __launch_bounds__(32 * kWarps)
    selection_gradient(const __grid_constant__ SelectionGradient p) {
  const RoutingRule& rule = p.rule;
  const int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  if (token >= p.tokens) return;
  const auto logit = [&](int e) {
    return read_float(p.logits, token * rule.experts + e) + read_float_or(rule.logit_bias, e, 0.f);
  };
  const int expert = lane < rule.top_k ? p.ids[token * rule.top_k + lane] : -1;
  const bool real = in_range(expert, rule.experts), softmax = rule.scoring == Scoring::kSoftmax;
  const float own = real ? logit(expert) : -INFINITY;
  const float given = real ? p.gradient[token * rule.top_k + lane] * rule.scale : 0.f;

  float largest = -INFINITY, total = 0.f, score, slope;
  if (softmax) {
#pragma unroll 4
    for (int e = lane; e < rule.experts; e += 32) largest = fmaxf(largest, logit(e));
    for (int distance = 16; distance > 0; distance /= 2)
      largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, distance));
#pragma unroll 4
    for (int e = lane; e < rule.experts; e += 32) total += __expf(logit(e) - largest);
    total = warp_sum(total);
    score = slope = __expf(own - largest) / total;
  } else if (const float sigmoid = 1.f / (1.f + __expf(-own)); rule.scoring == Scoring::kSigmoid) {
    score = sigmoid, slope = sigmoid / (1.f + __expf(own));
  } else {
    score = sqrtf(own > 20.f ? own : log1pf(expf(own)));
    slope = score == 0.f ? 0.f : sigmoid / (2.f * score);
  }

  const float divisor = rule.renormalize ? warp_sum(score) + 1e-20f : 1.f, share = score / divisor;
  const float for_share = real ? given * read_float_or(rule.expert_scale, expert, 1.f) : 0.f;
  const float mean = warp_sum(for_share * share);
  // Softmax ties each score to all logits, unless renormalising cancels that.
  const bool dense = softmax && !rule.renormalize && !p.for_scale;
  const float for_score = (rule.renormalize || softmax ? for_share - mean : for_share) / divisor;
  for (int e = lane; e < rule.experts; e += 32)
    write_float(p.out, token * p.out_stride + e,
                dense ? -mean * __expf(logit(e) - largest) / total : 0.f);
  __syncwarp();
  if (real)
    write_float(p.out, token * p.out_stride + expert,
                p.for_scale ? given * share : for_score * slope);
}

}  // namespace

void add_selection_gradient(const SelectionGradient& p, Plan& plan) {
  if (p.tokens == 0) return;
  plan.add("selection_gradient", selection_gradient,
           {ceil_div(unsigned(p.tokens), kWarps), 32 * kWarps}, p);
}

}  // namespace gmg
