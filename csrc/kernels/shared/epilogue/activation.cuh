// The activations and their derivatives, in FP32. NaN passes through the clamps.
#pragma once

#include "kernels/activation.h"

namespace gmg {

// Since (1 + tanh(y)) / 2 = sigmoid(2y), gelu_tanh is g * sigmoid(g * (linear + cubed * g^2)).
inline constexpr float kGeluLinear = 1.5957691216f, kGeluCubed = kGeluLinear * 0.044715f;

__device__ __forceinline__ float at_most(float value, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

// Two special-function instructions, without the range fixes that the intrinsics add.
__device__ __forceinline__ float sigmoid(float value) {
  value *= -1.4426950409f;
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ __forceinline__ float clamped_up(const Activation& activation, float up) {
  return -at_most(-at_most(up, activation.limit), activation.limit) + activation.up_offset;
}

// What g is multiplied by within the sigmoid: linear + cubed * g^2.
struct Steepness {
  float linear, cubed;

  __device__ explicit Steepness(const Activation& activation) {
    using enum Activation::Kind;
    const bool gelu = activation.kind == kGeluTanh || activation.kind == kGeluTanhNoMul;
    linear = gelu ? kGeluLinear : activation.alpha, cubed = gelu ? kGeluCubed : 0.f;
  }

  __device__ float at(float gate) const { return fmaf(cubed * gate, gate, linear); }
};

// SwiGLU or gelu_tanh. The second has no limit and no offset, so one formula serves both.
__device__ __forceinline__ float common_gated(const Activation& activation, float gate, float up) {
  gate = at_most(gate, activation.limit);
  return gate * sigmoid(gate * Steepness(activation).at(gate)) * clamped_up(activation, up);
}

// The normal distribution function is sigmoid(g * this), to within 5e-7. That takes half of erff's
// instructions.
__device__ __forceinline__ float normal_steepness(float gate) {
  constexpr float kTerms[] = {-1.8010057e-7f,  6.54390024e-6f, -1.0122956e-4f,
                              -9.18709723e-5f, 0.0726942132f,  1.59576267f};
  const float square = fminf(gate * gate, 36.f);
  float sum = 1.83275084e-9f;
#pragma unroll
  for (float term : kTerms) sum = fmaf(sum, square, term);
  return sum;
}

// By PTX's bound, the relative error is at most 2^-11.
__device__ __forceinline__ float fast_tanh(float value) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

// bound * tanh(value / bound), but NaN for an infinity, which would otherwise be hidden.
__device__ __forceinline__ float softened(float value, float bound) {
  return fmaf(value, 0.f, bound * fast_tanh(__fdividef(value, bound)));
}

// gelu, situ or swiglustep, by selection and with no branch: epilogues unroll this many times.
__device__ __forceinline__ float other_gated(const Activation& activation, float gate, float up) {
  using enum Activation::Kind;
  const bool situ = activation.kind == kSitu;
  const float share = sigmoid(gate * (activation.kind == kGelu ? normal_steepness(gate) : 1.f));
  const float value = (situ ? softened(gate, activation.alpha) : gate) * share;
  return at_most(value, situ ? INFINITY : activation.limit) * (situ && activation.limit < INFINITY
                                                                   ? softened(up, activation.limit)
                                                                   : clamped_up(activation, up));
}

__device__ __forceinline__ float ungated(const Activation& activation, float value) {
  using enum Activation::Kind;
  const float steepness =
      activation.kind == kGeluNoMul ? normal_steepness(value) : Steepness(activation).at(value);
  return activation.kind == kRelu2 ? (value < 0.f ? 0.f : value * value)
                                   : value * sigmoid(value * steepness);
}

// Without a gate, `gate` is the one input.
__device__ __forceinline__ float activate(const Activation& activation, float gate, float up) {
  if (activation.is_common()) [[likely]]
    return common_gated(activation, gate, up);
  return activation.gated() ? other_gated(activation, gate, up) : ungated(activation, gate);
}

// SiLU in one special-function instruction, for epilogues that those would bind. By PTX's bound on
// tanh, the error is at most 2^-12 of the gate.
__device__ __forceinline__ float tanh_silu(float gate) {
  return fmaf(0.5f * gate, fast_tanh(0.5f * gate), 0.5f * gate);
}

// Calls `visit` with a function of (gate, up), so that a loop inside it does not branch. Without a
// gate it calls `otherwise`.
template <class Visit, class Otherwise>
__device__ __forceinline__ void with_gated(const Activation& activation, Visit visit,
                                           Otherwise otherwise) {
  if (activation.is_silu()) {
    visit([](float gate, float up) { return tanh_silu(gate) * up; });
  } else if (activation.is_common()) {
    visit([&](float gate, float up) { return common_gated(activation, gate, up); });
  } else if (activation.gated()) {
    visit([&](float gate, float up) { return other_gated(activation, gate, up); });
  } else {
    otherwise();
  }
}

// SiLU as `common_gated` has it, and its derivative.
struct SigmoidSilu {
  float value, slope;

  __device__ explicit SigmoidSilu(float gate) {
    const float s = sigmoid(gate);
    value = gate * s, slope = fmaf(value, 1.f - s, s);
  }
};

struct Slopes {
  float value, by_gate, by_up;
};

// A function of one input at some point.
struct Tangent {
  float value, slope;
};

// g * sigmoid(g * steepness(g))
__device__ __forceinline__ Tangent swish_tangent(const Steepness& steepness, float g) {
  const float s = sigmoid(g * steepness.at(g));
  return {g * s, s + g * s * (1.f - s) * fmaf(3.f * steepness.cubed * g, g, steepness.linear)};
}

__device__ __forceinline__ Tangent soft_tangent(float value, float bound) {
  const float t = tanhf(__fdividef(value, bound));
  return {fmaf(value, 0.f, bound * t), 1.f - t * t};
}

__device__ __forceinline__ Tangent clamp_tangent(const Activation& activation, float up) {
  return {clamped_up(activation, up), fabsf(up) > activation.limit ? 0.f : 1.f};
}

// Of the gate, or of the one input, for the kinds that are not common.
__device__ __forceinline__ Tangent other_tangent(const Activation& activation, float g) {
  using enum Activation::Kind;
  if (activation.kind == kRelu2) return g < 0.f ? Tangent{} : Tangent{g * g, 2.f * g};
  if (activation.kind == kGelu || activation.kind == kGeluNoMul) {
    const float share = sigmoid(g * normal_steepness(g));
    return {g * share, share + g * 0.3989422804f * __expf(-0.5f * g * g)};
  }
  if (activation.kind == kSitu) {
    const Tangent soft = soft_tangent(g, activation.alpha);
    const float s = sigmoid(g);
    return {soft.value * s, s * (soft.slope + soft.value * (1.f - s))};
  }
  const Tangent swish = swish_tangent(Steepness(activation), g);
  return swish.value > activation.limit ? Tangent{activation.limit, 0.f} : swish;
}

__device__ __forceinline__ Slopes slopes(const Activation& activation, float gate, float up) {
  if (activation.is_common()) {
    const Tangent g = swish_tangent(Steepness(activation), at_most(gate, activation.limit));
    const float u = clamped_up(activation, up);
    return {g.value * u, gate > activation.limit ? 0.f : g.slope * u,
            fabsf(up) > activation.limit ? 0.f : g.value};
  }
  const bool softens = activation.kind == Activation::Kind::kSitu && activation.limit < INFINITY;
  const Tangent g = other_tangent(activation, gate), u = !activation.gated() ? Tangent{1.f, 0.f}
                                                         : softens
                                                             ? soft_tangent(up, activation.limit)
                                                             : clamp_tangent(activation, up);
  return {g.value * u.value, g.slope * u.value, g.value * u.slope};
}

}  // namespace gmg
