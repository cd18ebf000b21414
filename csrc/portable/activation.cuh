// The activations, in FP32.
#pragma once

#include "core/expert_gemm.h"

namespace gmg {

// The clamps are comparisons, so that NaN passes through them.
__device__ __forceinline__ float activate(const Activation& activation, float gate, float up) {
  if (activation.kind == Activation::Kind::kRelu2) return gate < 0.f ? 0.f : gate * gate;
  float argument;
  if (activation.kind == Activation::Kind::kSwiGlu) {
    const float limit = activation.limit;
    gate = gate > limit ? limit : gate;
    up = (up > limit ? limit : up < -limit ? -limit : up) + activation.up_offset;
    argument = activation.alpha * gate;
  } else {  // (1 + tanh(y)) / 2 = sigmoid(2y)
    argument = 1.5957691216f * gate * (1.f + 0.044715f * gate * gate);
  }
  return __fdividef(gate, 1.f + __expf(-argument)) * up;
}

}  // namespace gmg
