// The backward pass's plan. With z the preactivation and h the activation:
//
//   dh = dy[token] * w2      dz, weight * h and the routing weights' gradient from dh and z
//   dw2 = dy[token]^T * (weight * h)      dw13 = dz^T * x[token]      dx = sum of dz * w13
//
// For the common layer, a fused GEMM may do all of the first line.

#include "common/registry.h"
#include "kernels/gradient.h"
#include "kernels/overflow.h"
#include "ops/moe/moe.h"

namespace gmg {
namespace {

// Quantised experts are expanded to 16 bits a few at a time, but at least one.
constexpr int64_t kMaxExpandedBytes = 512 << 20;

// With fewer rows an expert, a sorted copy costs more than the plain GEMM's wider tiles save.
constexpr int kRowsForCopy = 1024;

int64_t padded(int64_t values) { return round_up(values, 8); }

// Rows of 16-bit values.
struct Matrix {
  uint8_t* data;
  int64_t stride;
};

struct Scratch {
  SortedRows rows;
  Matrix wide;  // sorted copies of dy and of x, and at last each slot's dx
  Matrix h, dz;
  float* dots;
  bool* in_bf16;
  uint8_t* expanded;
  int64_t expanded_bytes, bytes;

  Scratch(void* memory, int64_t slots, int64_t hidden, int64_t intermediate, int64_t w13_rows,
          int experts, bool quantized) {
    Arena arena(memory);
    const auto matrix = [&](int64_t columns) {
      return Matrix{arena.take<uint8_t>(2 * slots * padded(columns)), padded(columns)};
    };
    rows = arena.sorted_rows(slots, experts);
    wide = matrix(hidden), h = matrix(intermediate), dz = matrix(w13_rows);
    dots = arena.take<float>(slots * ceil_div(intermediate, 64));
    in_bf16 = arena.take<bool>(slots);
    const int64_t expert = 2 * padded(w13_rows) * padded(hidden);
    expanded_bytes =
        quantized ? std::min(experts * expert, std::max(expert, kMaxExpandedBytes)) : 0;
    expanded = arena.take<uint8_t>(expanded_bytes);
    bytes = arena.used();
  }
};

class Backward {
 public:
  Backward(const BackwardProblem& p, Plan& plan) : p_(p), plan_(plan) {}

  void plan() {
    add_sort(up_.slots, rows_, false, plan_);
    const bool differentiated =
        times_weights(p_.dy, {}, down_.weights, scratch_.h, silu_gradient());
    const float* weight = up_.weight_on_input ? nullptr : rows_.weight;
    if (up_.weight_on_input && p_.for_w13_bias.data) {
      through_activation(true), sum_dz(), repair_overflow(true);
    }
    if (!differentiated) {
      through_activation(false);
    } else if (p_.for_weights.data) {
      add_slot_totals(
          {scratch_.dots, rows_.row, slots_, ceil_div(down_.weights.k, 64), p_.for_weights}, plan_);
    }
    if (!up_.weight_on_input) sum_dz();
    if (p_.for_w2_bias.data) {
      add_sums({{const_cast<void*>(p_.dy), dtype_},
                hidden_,
                rows_.token,
                weight,
                rows_.ends,
                experts_,
                0,
                hidden_,
                p_.for_w2_bias},
               plan_);
    }
    weight_gradient(p_.for_w2, p_.dy, scratch_.h, down_.weights.k, p_.for_w2.transposed);
    weight_gradient(p_.for_w13, up_.x, scratch_.dz, up_.weights.rows, !p_.for_w13.transposed);
    if (p_.for_hidden.data) {
      times_weights(nullptr, scratch_.dz, up_.weights, scratch_.wide);
      add_combine({scratch_.wide.data, scratch_.wide.stride, rows_.row, nullptr, up_.slots.tokens,
                   up_.slots.rule.top_k, hidden_, p_.for_hidden},
                  plan_);
    }
    repair_overflow(false);
  }

 private:
  Operand operand(const void* data, int width, int64_t stride) const {
    return Operand::matrix(data, dtype_, slots_, width, stride);
  }

  // Gives `of`, an operand of `gemm`, the rows of `tokens` in sorted order: by gathering them in a
  // fused kernel, or else from a sorted copy.
  void take_rows(const void* tokens, Operand& of, GemmProblem& gemm,
                 const SiluGradient& through = {}) {
    const auto view = [&](const void* data, int64_t stride) {
      const Operand rows = operand(data, hidden_, stride);
      return gemm.split == Split::kK ? rows.transposed() : rows;
    };
    of = view(tokens, hidden_), of.gather = rows_.token;
    gemm.fused = true, gemm.epilogue.dtype = dtype_;
    const GemmKernel* kernel =
        plan_.forces(kCopiedRows) ? nullptr : select_gemm_kernel(gemm, plan_);
    if (kernel && kernel->takes_silu_gradient(gemm.w)) gemm.epilogue.silu_gradient = through;
    gemm.fused =
        kernel && (gemm.epilogue.silu_gradient.dz || p_.layer.rows_of_expert() < kRowsForCopy ||
                   plan_.forces(kGatheredRows) || plan_.forces(kernel->name));
    plan_.note(kGatheredRows, gemm.fused), plan_.note(kCopiedRows, !gemm.fused);
    if (gemm.fused) return;
    if (std::exchange(copied_, tokens) != tokens) {
      add_gather({tokens, scratch_.wide.data, rows_.token, rows_.ends + experts_ - 1, slots_,
                  hidden_, scratch_.wide.stride},
                 plan_);
    }
    of = view(scratch_.wide.data, scratch_.wide.stride);
  }

  // For the common layer, where dh's GEMM may apply it. Otherwise `dz` is null.
  SiluGradient silu_gradient() const {
    const bool common = up_.activation.is_silu() && up_.activation.halves() &&
                        !up_.weight_on_input && !up_.bias.data && !down_.bias.data;
    if (!common) return {};
    return {p_.layer.preactivation, rows_.weight, scratch_.dz.data, scratch_.dots};
  }

  // out = x * w, where x is the rows of `tokens`, or else `sorted`. Returns whether it went on
  // `through` the activation.
  bool times_weights(const void* tokens, const Matrix& sorted, const Operand& w, const Matrix& out,
                     const SiluGradient& through = {}) {
    if (slots_ == 0 || w.k == 0) return false;
    bool went_through = false;
    const bool expands = w.spec.is_quantized() && w.rows > 0;
    Operand plain = w;
    if (w.spec.is_quantized()) {
      plain = Operand::matrix(scratch_.expanded, dtype_, w.rows, w.k, padded(w.k));
      plain.group_stride = w.rows * plain.row_stride;
    }
    const int step = expands
                         ? std::min<int64_t>(scratch_.expanded_bytes / plain.group_stride, experts_)
                         : experts_;
    for (int first = 0; first < experts_; first += step) {
      plain.groups = std::min(step, experts_ - first);
      if (expands)
        add_dequantize(
            {w, first, plain.groups, rows_.counts, {scratch_.expanded, dtype_}, padded(w.k)},
            plan_);
      SortedRows part = rows_;
      part.ends += first;
      GemmProblem gemm = gemm_over(part, operand(sorted.data, w.rows, sorted.stride),
                                   plain.transposed(), dtype_, {out.data, dtype_}, out.stride);
      if (first > 0) gemm.first_row = part.ends - 1;
      if (tokens) take_rows(tokens, gemm.x, gemm, through);
      went_through = gemm.epilogue.silu_gradient.dz;
      plan_gemm(gemm, plan_);
    }
    return went_through;
  }

  // Each expert's sum of the outer products of the rows of `tokens` and of `sorted`.
  void weight_gradient(const WeightGradient& out, const void* tokens, const Matrix& sorted,
                       int width, bool hidden_is_contiguous) {
    if (!out.matrices.data || experts_ == 0) return;
    Operand x = operand(tokens, hidden_, hidden_).transposed(),
            w = operand(sorted.data, width, sorted.stride).transposed();
    if (hidden_is_contiguous) std::swap(x, w);
    GemmProblem gemm = gemm_over(rows_, x, w, dtype_, out.matrices, w.rows);
    gemm.groups = experts_, gemm.split = Split::kK, gemm.leaves_rest = false;
    take_rows(tokens, hidden_is_contiguous ? gemm.w : gemm.x, gemm);
    plan_gemm(gemm, plan_);
  }

  void through_activation(bool for_bias) const {
    add_activation_gradient(
        {up_.activation, dtype_, slots_, up_.slots.rule.top_k, down_.weights.k, up_.weight_on_input,
         rows_, up_.slots, p_.layer.preactivation, up_.bias, scratch_.h.data, scratch_.dz.data,
         scratch_.h.stride, scratch_.dz.stride, for_bias, p_.for_weights, p_.dy, down_.bias,
         hidden_},
        plan_);
  }

  void sum_dz() const {
    if (!p_.for_w13_bias.data) return;
    add_sums({{scratch_.dz.data, dtype_},
              scratch_.dz.stride,
              nullptr,
              nullptr,
              rows_.ends,
              experts_,
              0,
              up_.weights.rows,
              p_.for_w13_bias},
             plan_);
  }

  // Follows the sums over dz and h, whose rows it may change. `for_bias` is through_activation's.
  void repair_overflow(bool for_bias) const {
    if (dtype_ != DType::kFloat16 || slots_ == 0) return;
    const Matrix &dz = scratch_.dz, &h = scratch_.h;
    add_gradient_repair({up_, down_, p_.dy, p_.layer.preactivation, rows_.row, dz.data, h.data,
                         dz.stride, h.stride, scratch_.in_bf16, for_bias ? Array() : p_.for_hidden,
                         for_bias ? Array() : p_.for_weights, for_bias},
                        plan_);
    const auto sum_again = [&](const Matrix& sorted, int width, const void* tokens, Array out,
                               bool transposed) {
      add_weight_gradient_repair({rows_, scratch_.in_bf16, sorted.data, tokens, sorted.stride,
                                  experts_, width, tokens ? hidden_ : 1, out, transposed},
                                 plan_);
    };
    if (for_bias == up_.weight_on_input)
      sum_again(dz, up_.weights.rows, nullptr, p_.for_w13_bias, false);
    if (for_bias) return;
    sum_again(dz, up_.weights.rows, up_.x, p_.for_w13.matrices, p_.for_w13.transposed);
    sum_again(h, down_.weights.k, p_.dy, p_.for_w2.matrices, !p_.for_w2.transposed);
  }

  const BackwardProblem& p_;
  Plan& plan_;
  const SkinnyGemm &up_ = p_.layer.up, &down_ = p_.layer.down;
  const DType dtype_ = up_.dtype;
  const int slots_ = p_.layer.slots(), experts_ = up_.weights.groups, hidden_ = up_.weights.k;
  const Scratch scratch_{p_.layer.workspace,
                         slots_,
                         hidden_,
                         down_.weights.k,
                         up_.weights.rows,
                         experts_,
                         up_.weights.spec.is_quantized() || down_.weights.spec.is_quantized()};
  const SortedRows& rows_ = scratch_.rows;
  const void* copied_ = nullptr;
};

}  // namespace

int64_t backward_workspace_bytes(int64_t tokens, int64_t top_k, int64_t hidden,
                                 int64_t intermediate, int64_t w13_rows, int experts,
                                 bool quantized) {
  return Scratch(nullptr, tokens * top_k, hidden, intermediate, w13_rows, experts, quantized).bytes;
}

void plan_backward(const BackwardProblem& problem, Plan& plan) { Backward(problem, plan).plan(); }

}  // namespace gmg
