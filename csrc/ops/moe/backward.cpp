// The backward pass's path of kernels. With z the preactivation and h the activation:
//
//   dh = dy[token] * w2      dz, weight * h and the routing weights' gradient from dh and z
//   dw2 = dy[token]^T * (weight * h)      dw13 = dz^T * x[token]      dx = sum of dz * w13
//
// For the common layer, Hopper does the first line in one kernel.

#include "common/registry.h"
#include "kernels/gradient.h"
#include "kernels/overflow.h"
#include "ops/gemm/fused.h"
#include "ops/gemm/planner.h"
#include "ops/moe/prefill.h"
#include "ops/moe/training.h"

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

  Operand rows() const { return {data, 0, 2 * stride, 2, true}; }
  Operand columns() const { return {data, 0, 2, 2 * stride, false}; }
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
    rows = take_sorted_rows(arena, slots, experts);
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
  Backward(const BackwardProblem& p, const Stream& stream) : p_(p), stream_(stream) {}

  void run() {
    launch_sort(up_.slots, rows_, false, stream_);
    const bool differentiated =
        times_weights(p_.dy, {}, down_.weights, scratch_.h, silu_gradient());
    const float* weight = up_.weight_on_input ? nullptr : rows_.weight;
    if (up_.weight_on_input && p_.for_w13_bias.data) {
      through_activation(true), sum_dz(), repair_overflow(true);
    }
    if (!differentiated) {
      through_activation(false);
    } else if (p_.for_weights.data) {
      launch_slot_totals(
          {scratch_.dots, rows_.row, slots_, ceil_div(down_.weights.k, 64), p_.for_weights},
          stream_);
    }
    if (!up_.weight_on_input) sum_dz();
    if (p_.for_w2_bias.data) {
      launch_sums({{const_cast<void*>(p_.dy), dtype_},
                   hidden_,
                   rows_.token,
                   weight,
                   rows_.ends,
                   experts_,
                   0,
                   hidden_,
                   p_.for_w2_bias},
                  stream_);
    }
    weight_gradient(p_.for_w2, p_.dy, scratch_.h, down_.weights.k, p_.for_w2.transposed);
    weight_gradient(p_.for_w13, up_.x, scratch_.dz, up_.weights.n, !p_.for_w13.transposed);
    if (p_.for_hidden.data) {
      times_weights(nullptr, scratch_.dz, up_.weights, scratch_.wide);
      launch_combine({scratch_.wide.data, scratch_.wide.stride, rows_.row, nullptr,
                      up_.slots.tokens, up_.slots.rule.top_k, hidden_, p_.for_hidden},
                     stream_);
    }
    repair_overflow(false);
  }

 private:
  Matrix of_tokens(const void* data) const {
    return {static_cast<uint8_t*>(const_cast<void*>(data)), hidden_};
  }

  Matrix sorted_copy(const void* tokens) {
    if (copied_ != tokens) {
      launch_gather({copied_ = tokens, scratch_.wide.data, rows_.token, rows_.ends + experts_ - 1,
                     slots_, hidden_, scratch_.wide.stride},
                    stream_);
    }
    return scratch_.wide;
  }

  bool gathers(const GemmProblem& gemm) const {
    const bool faster = rows_of_expert(p_.layer) < kRowsForCopy;
    return (faster || forced_kernel == "gathered_rows") && forced_kernel != "copied_rows" &&
           find_fused_kernel(gemm, stream_.gpu);
  }

  // For the common layer, where dh's GEMM can apply it. Otherwise `dz` is null.
  SiluGradient silu_gradient() const {
    const bool common = up_.activation.is_silu() && up_.activation.halves() &&
                        !up_.weight_on_input && !up_.bias.data && !down_.bias.data;
    if (!common || !stream_.gpu.hopper || down_.weights.format == WeightFormat::kTransposed ||
        forced_kernel == "copied_rows")
      return {};
    return {p_.layer.preactivation, rows_.weight, scratch_.dz.data, scratch_.dots};
  }

  // out = x * w, where x is the rows of `tokens`, or else `sorted`. Returns whether it went on
  // `through` the activation.
  bool times_weights(const void* tokens, const Matrix& sorted, const Weights& w, const Matrix& out,
                     const SiluGradient& through = {}) {
    if (slots_ == 0 || w.k == 0) return false;
    bool went_through = false;
    const bool expands = w.is_quantized() && w.n > 0;
    const int64_t line = 2 * padded(w.k);
    const int step =
        expands ? std::min<int64_t>(scratch_.expanded_bytes / (w.n * line), experts_) : experts_;
    for (int first = 0; first < experts_; first += step) {
      Weights turned{};
      turned.experts = std::min(step, experts_ - first), turned.n = w.k, turned.k = w.n;
      turned.format =
          w.format == WeightFormat::kTransposed ? WeightFormat::kDense : WeightFormat::kTransposed;
      turned.data = w.data, turned.expert_stride = w.expert_stride,
      turned.line_stride = w.line_stride;
      if (expands) {
        launch_dequantize(
            {w, first, turned.experts, rows_.counts, {scratch_.expanded, dtype_}, line / 2},
            stream_);
        turned.data = scratch_.expanded, turned.expert_stride = w.n * line,
        turned.line_stride = line;
      }
      SortedRows part = rows_;
      part.ends += first;
      GemmProblem gemm = gemm_over(part, slots_, turned, dtype_);
      if (first > 0) gemm.first_row = part.ends - 1;
      gemm.out = {out.data, dtype_}, gemm.out_row_stride = out.stride;
      gemm.x = (tokens ? of_tokens(tokens) : sorted).rows();
      went_through = through.dz && find_fused_kernel(gemm, stream_.gpu);
      if (went_through || (tokens && gathers(gemm))) {
        run_fused_gemm(gemm, {.token = rows_.token, .dtype = dtype_, .silu_gradient = through},
                       stream_);
      } else {
        if (tokens) gemm.x = sorted_copy(tokens).rows();
        run_grouped_gemm(gemm, stream_);
      }
    }
    return went_through;
  }

  // Each expert's sum of the outer products of the rows of `tokens` and of `sorted`.
  void weight_gradient(const WeightGradient& out, const void* tokens, const Matrix& sorted,
                       int width, bool hidden_is_contiguous) {
    if (!out.matrices.data || experts_ == 0) return;
    GemmProblem gemm{};
    gemm.groups = experts_, gemm.k = slots_, gemm.dtype = dtype_, gemm.pdl = true;
    gemm.split = Split::kK, gemm.sizes = {rows_.ends, DType::kInt32}, gemm.cumulative = true;
    gemm.rows = hidden_is_contiguous ? width : hidden_,
    gemm.n = hidden_is_contiguous ? hidden_ : width;
    gemm.out = out.matrices, gemm.out_row_stride = gemm.n, gemm.out_n_stride = 1;
    Operand& gathered = hidden_is_contiguous ? gemm.w : gemm.x;
    (hidden_is_contiguous ? gemm.x : gemm.w) = sorted.columns();
    gathered = of_tokens(tokens).columns();
    if (gathers(gemm)) {
      return run_fused_gemm(
          gemm, {.token = rows_.token, .gathers_w = hidden_is_contiguous, .dtype = dtype_},
          stream_);
    }
    gathered = sorted_copy(tokens).columns();
    run_grouped_gemm(gemm, stream_);
  }

  void through_activation(bool for_bias) const {
    launch_activation_gradient(
        {up_.activation, dtype_, slots_, up_.slots.rule.top_k, down_.weights.k, up_.weight_on_input,
         rows_, up_.slots, p_.layer.preactivation, up_.bias, scratch_.h.data, scratch_.dz.data,
         scratch_.h.stride, scratch_.dz.stride, for_bias, p_.for_weights, p_.dy, down_.bias,
         hidden_},
        stream_);
  }

  void sum_dz() const {
    if (!p_.for_w13_bias.data) return;
    launch_sums({{scratch_.dz.data, dtype_},
                 scratch_.dz.stride,
                 nullptr,
                 nullptr,
                 rows_.ends,
                 experts_,
                 0,
                 up_.weights.n,
                 p_.for_w13_bias},
                stream_);
  }

  // Follows the sums over dz and h, whose rows it may change. `for_bias` is through_activation's.
  void repair_overflow(bool for_bias) const {
    if (dtype_ != DType::kFloat16 || slots_ == 0) return;
    const Matrix &dz = scratch_.dz, &h = scratch_.h;
    launch_gradient_repair(
        {up_, down_, p_.dy, p_.layer.preactivation, rows_.row, dz.data, h.data, dz.stride, h.stride,
         scratch_.in_bf16, for_bias ? Array() : p_.for_hidden, for_bias ? Array() : p_.for_weights,
         for_bias},
        stream_);
    const auto sum_again = [&](const Matrix& sorted, int width, const void* tokens, Array out,
                               bool transposed) {
      launch_weight_gradient_repair({rows_, scratch_.in_bf16, sorted.data, tokens, sorted.stride,
                                     experts_, width, tokens ? hidden_ : 1, out, transposed},
                                    stream_);
    };
    if (for_bias == up_.weight_on_input)
      sum_again(dz, up_.weights.n, nullptr, p_.for_w13_bias, false);
    if (for_bias) return;
    sum_again(dz, up_.weights.n, up_.x, p_.for_w13.matrices, p_.for_w13.transposed);
    sum_again(h, down_.weights.k, p_.dy, p_.for_w2.matrices, !p_.for_w2.transposed);
  }

  const BackwardProblem& p_;
  const Stream& stream_;
  const SkinnyGemm &up_ = p_.layer.up, &down_ = p_.layer.down;
  const DType dtype_ = up_.dtype;
  const int slots_ = up_.slots.tokens * up_.slots.rule.top_k, experts_ = up_.weights.experts,
            hidden_ = up_.weights.k;
  const Scratch scratch_{p_.layer.workspace,
                         slots_,
                         hidden_,
                         down_.weights.k,
                         up_.weights.n,
                         experts_,
                         up_.weights.is_quantized() || down_.weights.is_quantized()};
  const SortedRows& rows_ = scratch_.rows;
  const void* copied_ = nullptr;
};

}  // namespace

int64_t backward_workspace_bytes(int64_t tokens, int64_t top_k, int64_t hidden,
                                 int64_t intermediate, int64_t w13_rows, int experts,
                                 bool quantized) {
  return Scratch(nullptr, tokens * top_k, hidden, intermediate, w13_rows, experts, quantized).bytes;
}

void run_backward(const BackwardProblem& problem, const Stream& stream) {
  Backward(problem, stream).run();
}

}  // namespace gmg
