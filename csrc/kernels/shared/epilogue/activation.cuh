// The activations and their derivatives, in FP32. NaN passes through the clamps.
#pragma once

#include "kernels/activation.h"

namespace gmg {

// Since (1 + tanh(y)) / 2 = sigmoid(2y), gelu_tanh is g * sigmoid(g * (kGelu + kGeluCubed * g^2)).
inline constexpr float kGelu = 1.5957691216f, kGeluCubed = kGelu * 0.044715f;

// The one activation without a gate is relu2.
__device__ __forceinline__ float ungated(float value) { return value < 0.f ? 0.f : value * value; }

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

  __device__ explicit Steepness(const Activation& activation)
      : linear(activation.kind == Activation::Kind::kGeluTanh ? kGelu : activation.alpha),
        cubed(activation.kind == Activation::Kind::kGeluTanh ? kGeluCubed : 0.f) {}

  __device__ float at(float gate) const { return fmaf(cubed * gate, gate, linear); }
};

// gelu_tanh has no limit and no offset, so one formula serves both gated kinds.
__device__ __forceinline__ float gated(const Activation& activation, float gate, float up) {
  gate = at_most(gate, activation.limit);
  return gate * sigmoid(gate * Steepness(activation).at(gate)) * clamped_up(activation, up);
}

__device__ __forceinline__ float activate(const Activation& activation, float gate, float up) {
  return activation.ungated() ? ungated(gate) : gated(activation, gate, up);
}

// SiLU in one special-function instruction, for epilogues that those would bind. By PTX's bound on
// tanh, the error is at most 2^-12 of the gate.
__device__ __forceinline__ float tanh_silu(float gate) {
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(0.5f * gate));
  return fmaf(0.5f * gate, tanh, 0.5f * gate);
}

// SiLU as `gated` has it, and its derivative.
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

__device__ __forceinline__ Slopes slopes(const Activation& activation, float gate, float up) {
  if (activation.ungated()) return {ungated(gate), gate < 0.f ? 0.f : 2.f * gate, 0.f};
  const Steepness steepness(activation);
  const float g = at_most(gate, activation.limit), u = clamped_up(activation, up),
              s = sigmoid(g * steepness.at(g));
  const float slope = s + g * s * (1.f - s) * fmaf(3.f * steepness.cubed * g, g, steepness.linear);
  return {g * s * u, gate > activation.limit ? 0.f : slope * u,
          fabsf(up) > activation.limit ? 0.f : g * s};
}

}  // namespace gmg
