// The layer's activation. kernels/shared/epilogue/activation.cuh has the formulas.
#pragma once

#include <cmath>

#include "common/math.h"

namespace gmg {

struct Activation {
  // The numbers after kNone are those of the raw ops' `activation`.
  enum class Kind : int { kNone = -1, kSwiGlu, kGeluTanh, kRelu2, kCount };
  static constexpr const char* kNames = "0 (SwiGLU), 1 (gelu_tanh) or 2 (relu2)";

  Kind kind = Kind::kNone;
  bool interleaved = false;  // gate's rows are the even ones, not the first half
  float limit = 0.f, alpha = 0.f, up_offset = 0.f;

  GMG_HOST_DEVICE bool is_none() const { return kind == Kind::kNone; }
  GMG_HOST_DEVICE bool gated() const { return kind == Kind::kSwiGlu || kind == Kind::kGeluTanh; }
  GMG_HOST_DEVICE bool ungated() const { return kind == Kind::kRelu2; }
  GMG_HOST_DEVICE bool is_silu() const {
    return kind == Kind::kSwiGlu && limit == INFINITY && alpha == 1.f && up_offset == 0.f;
  }
  // Whether gate and up lie in two halves, from each of which a tile takes half of its rows.
  GMG_HOST_DEVICE bool halves() const { return gated() && !interleaved; }
};

}  // namespace gmg
