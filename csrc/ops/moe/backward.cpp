// The backward pass's plan. With z the preactivation and h the activation:
//
//   dh = dy[token] * w2      dz, weight * h and the routing weights' gradient from dh and z
//   dw2 = dy[token]^T * (weight * h)      dw13 = dz^T * x[token]      dx = sum of dz * w13
//
// For the common layer, a fused GEMM may do all of the first line. An adapter's b has the gradient
// of a weight whose input is projected, and its a that of one whose result's gradient is.

#include "ops/moe/backward.h"

#include "kernels/gradient.h"
#include "kernels/overflow.h"

namespace gmg {
namespace {

// One of the two weights with its adapter, and the sorted rows on either side.
struct Adapted {
  const Adapter& adapter;
  RowView input, gradient, projected_input, projected_gradient;
  Array for_a, for_b;
};

class Backward {
 public:
  Backward(const BackwardProblem& p, Plan& plan) : p_(p), plan_(plan) {}

  void plan() {
    const bool has_work = slots_ > 0 && experts_ > 0 && hidden_ > 0 && width_ > 0;
    const auto products =
        (p_.fp8 && has_work ? products_in_fp8 : products_in_16_bits)(p_, scratch_, plan_);
    add_sort(up_.slots, rows_, false, plan_);
    const int parts = products->through_down(project_gradient(second_), silu_gradient());
    if (up_.weight_on_input && p_.for_w13_bias.data) {
      through_activation(true), sum_dz(), repair_overflow(true);
    }
    if (parts == 0) {
      through_activation(false);
    } else if (p_.for_weights.data) {
      add_slot_totals({scratch_.dots, rows_.row, slots_, parts, p_.for_weights}, plan_);
    }
    if (!up_.weight_on_input) sum_dz();
    const float* weight = up_.weight_on_input ? nullptr : rows_.weight;
    if (p_.for_w2_bias.data) {
      add_sums({{dy_.values(), dtype_},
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
    const LowRank term = project_gradient(first_);
    adapter_gradients(weight);
    products->weight_gradients();
    if (p_.for_hidden.data) {
      products->through_up(term);
      add_combine({scratch_.wide.data, scratch_.wide.stride, rows_.row, nullptr, up_.slots.tokens,
                   up_.slots.rule.top_k, hidden_, p_.for_hidden},
                  plan_);
    }
    repair_overflow(false);
  }

 private:
  // For the common layer, where dh's GEMM may apply it. Otherwise `dz` is null.
  SiluGradient silu_gradient() const {
    const bool common = up_.activation.is_silu() && up_.activation.halves() &&
                        !up_.weight_on_input && !up_.bias.data && !down_.bias.data;
    if (!common) return {};
    return {p_.layer.preactivation, rows_.weight, scratch_.dz.values(), scratch_.dots};
  }

  void through_activation(bool for_bias) const {
    add_activation_gradient(
        {up_.activation, dtype_, slots_, up_.slots.rule.top_k, width_, up_.weight_on_input, rows_,
         up_.slots, p_.layer.preactivation, up_.bias, scratch_.h.values(), scratch_.dz.values(),
         scratch_.h.stride, scratch_.dz.stride, for_bias, p_.for_weights, p_.dy, down_.bias,
         hidden_},
        plan_);
  }

  void sum_dz() const {
    if (!p_.for_w13_bias.data) return;
    add_sums({{scratch_.dz.values(), dtype_},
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

  RowView projected_from(int column) const {
    return {static_cast<const uint16_t*>(scratch_.projected.data) + column,
            scratch_.projected.stride};
  }

  LowRank project_gradient(const Adapted& of) const {
    return plan_projection(of.adapter.transposed(), of.gradient, of.projected_gradient, p_.layer,
                           rows_, plan_);
  }

  // Calls visit(projected, rows, width, out, transposed) for the gradients of b and of a.
  static void for_gradients(const Adapted& of, auto visit) {
    visit(of.projected_input, of.gradient, of.adapter.b.rows, of.for_b, true);
    visit(of.projected_gradient, of.input, of.adapter.a.k, of.for_a, false);
  }

  // The forward pass saved the inputs' projections. The second lacks the factor `weight`.
  void adapter_gradients(const float* weight) const {
    Adapted first = first_, second = second_;
    if (dtype_ == DType::kFloat16) {  // whose repair changes the projections
      for (const Adapted& of : {first, second})
        plan_projection(of.adapter, of.input, of.projected_input, p_.layer, rows_, plan_);
      weight = nullptr;
    } else {
      first.projected_input = p_.layer.projection(false);
      second.projected_input = p_.layer.projection(true);
    }
    // Kernels that read L2 and those that read memory overlap. The first waits for the projections.
    bool beside = false;
    for (const Adapted* of : {&first, &second}) {
      for_gradients(*of, [&](RowView projected, RowView rows, int width, Array out, bool of_b) {
        if (!out.data || width == 0) return;
        add_adapter_gradient(
            {dtype_, projected, rows, of_b && of == &second ? weight : nullptr, rows_.ends,
             experts_, of->adapter.rank(), width, out, of_b, std::exchange(beside, true)},
            plan_);
      });
    }
  }

  void sum_again(RowView left, int left_width, RowView right, int right_width, Array out,
                 bool transposed) const {
    add_weight_gradient_repair({rows_.ends, scratch_.in_bf16, left, right, experts_, left_width,
                                right_width, out, transposed},
                               plan_);
  }

  void repair_adapter(const Adapted& of) const {
    if (!of.for_a.data && !of.for_b.data) return;
    const auto project = [&](const Operand& a, const RowView& x, const RowView& out) {
      add_projection_repair(
          {dtype_, x, a, of.adapter.scale, rows_.ends, slots_, out.values(), out.stride},
          scratch_.in_bf16, plan_);
    };
    project(of.adapter.a, of.input, of.projected_input);
    project(of.adapter.transposed().a, of.gradient, of.projected_gradient);
    for_gradients(of, [&](RowView projected, RowView rows, int width, Array out, bool transposed) {
      sum_again(projected, of.adapter.rank(), rows, width, out, transposed);
    });
  }

  // Follows the sums over dz and h, whose rows it may change. `for_bias` is through_activation's.
  void repair_overflow(bool for_bias) const {
    if (dtype_ != DType::kFloat16 || slots_ == 0) return;
    const RowView &dz = scratch_.dz, &h = scratch_.h;
    add_gradient_repair({up_, down_, first_.adapter, second_.adapter, scratch_.projected, p_.dy,
                         p_.layer.preactivation, rows_.row, dz.values(), h.values(), dz.stride,
                         h.stride, scratch_.in_bf16, for_bias ? Array() : p_.for_hidden,
                         for_bias ? Array() : p_.for_weights, for_bias},
                        plan_);
    if (for_bias == up_.weight_on_input)
      sum_again(dz, up_.weights.rows, {}, 1, p_.for_w13_bias, false);
    if (for_bias) return;
    sum_again(dz, up_.weights.rows, x_, hidden_, p_.for_w13.matrices, p_.for_w13.transposed);
    sum_again(h, width_, dy_, hidden_, p_.for_w2.matrices, !p_.for_w2.transposed);
    repair_adapter(first_), repair_adapter(second_);
  }

  const BackwardProblem& p_;
  Plan& plan_;
  const SkinnyGemm &up_ = p_.layer.up, &down_ = p_.layer.down;
  const DType dtype_ = up_.dtype;
  const int slots_ = p_.layer.slots(), experts_ = up_.weights.groups, hidden_ = up_.weights.k,
            width_ = down_.weights.k, up_rank_ = p_.layer.up_adapter.rank();
  const BackwardScratch scratch_{p_.layer.workspace, sizes_of(p_)};
  const SortedRows& rows_ = scratch_.rows;
  const RowView x_{up_.x, hidden_, rows_.token}, dy_{p_.dy, hidden_, rows_.token};
  const Adapted first_{p_.layer.up_adapter,      x_,         scratch_.dz, projected_from(0),
                       projected_from(up_rank_), p_.for_a13, p_.for_b13},
      second_{p_.layer.down_adapter,
              scratch_.h,
              dy_,
              projected_from(2 * up_rank_),
              projected_from(2 * up_rank_ + p_.layer.down_adapter.rank()),
              p_.for_a2,
              p_.for_b2};
};

}  // namespace

BackwardScratch::BackwardScratch(void* memory, const BackwardSizes& s) {
  Arena arena(memory);
  const auto matrix = [&](int64_t columns) {
    return RowView{arena.take<uint16_t>(s.slots * round_up(columns, 8)), round_up(columns, 8)};
  };
  rows = arena.sorted_rows(s.slots, s.experts);
  wide = matrix(s.hidden), h = matrix(s.intermediate), dz = matrix(s.w13_rows);
  projected = matrix(2 * s.ranks);
  dots = arena.take<float>(s.slots * ceil_div(s.intermediate, SiluGradient::kPartColumns));
  in_bf16 = arena.take<bool>(s.slots);
  rest = arena.take<uint8_t>(0), bytes = arena.used();
}

BackwardSizes sizes_of(const BackwardProblem& problem) {
  const LayerProblem& p = problem.layer;
  const Operand &first = p.up.weights, &second = p.down.weights;
  return {p.slots(),    first.k,
          second.k,     first.rows,
          first.groups, p.ranks(),
          problem.fp8,  first.spec.is_quantized() || second.spec.is_quantized()};
}

int64_t backward_workspace_bytes(const BackwardSizes& sizes) {
  return BackwardScratch(nullptr, sizes).bytes +
         (sizes.fp8 ? bytes_in_fp8 : bytes_in_16_bits)(sizes);
}

void plan_backward(const BackwardProblem& problem, Plan& plan) { Backward(problem, plan).plan(); }

}  // namespace gmg
