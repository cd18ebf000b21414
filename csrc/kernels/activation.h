// The layer's activation. kernels/shared/epilogue/activation.cuh has the formulas.
#pragma once

#include <cmath>

#include "common/math.h"

namespace gmg {

struct Activation {
  // The numbers after kNone are those of the raw ops' `activation`.
  enum class Kind : int {
    kNone = -1,
    kSwiGlu,
    kGeluTanh,
    kRelu2,
    kGelu,
    kSitu,
    kSwiGluStep,
    kSiluNoMul,
    kGeluNoMul,
    kGeluTanhNoMul,
    kCount
  };
  static constexpr const char* kNames =
      "0 (SwiGLU), 1 (gelu_tanh), 2 (relu2), 3 (gelu), 4 (situ), 5 (swiglustep), 6 (silu_no_mul), "
      "7 (gelu_no_mul) or 8 (gelu_tanh_no_mul)";

  Kind kind = Kind::kNone;
  bool interleaved = false;  // gate's rows are the even ones, not the first half
  bool has_gate = false;
  // For situ, `alpha` softens the gate and `limit` softens up.
  float limit = 0.f, alpha = 0.f, up_offset = 0.f;

  static Activation of(Kind kind, bool interleaved, float limit, float alpha, float up_offset) {
    const bool has_gate = kind != Kind::kRelu2 && kind < Kind::kSiluNoMul;
    return {kind, interleaved, has_gate, limit, alpha, up_offset};
  }
  bool takes_limit() const { return takes_alpha() || kind == Kind::kSwiGluStep; }
  bool takes_alpha() const { return takes_up_offset() || kind == Kind::kSitu; }
  bool takes_up_offset() const { return kind == Kind::kSwiGlu; }

  GMG_HOST_DEVICE bool is_none() const { return kind == Kind::kNone; }
  GMG_HOST_DEVICE bool gated() const { return has_gate; }
  GMG_HOST_DEVICE bool ungated() const { return !has_gate && !is_none(); }
  // Whether it is one of the two gated kinds that share a short formula.
  GMG_HOST_DEVICE bool is_common() const { return unsigned(kind) <= unsigned(Kind::kGeluTanh); }
  GMG_HOST_DEVICE bool is_silu() const {
    return kind == Kind::kSwiGlu && limit == INFINITY && alpha == 1.f && up_offset == 0.f;
  }
  // Whether gate and up lie in two halves, from each of which a tile takes half of its rows.
  GMG_HOST_DEVICE bool halves() const { return gated() && !interleaved; }
};

}  // namespace gmg
