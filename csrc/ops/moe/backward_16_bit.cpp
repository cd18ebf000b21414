// The backward pass's products in 16 bits. Quantised weights are multiplied as they are where a
// kernel can, and are otherwise expanded first.

#include "common/registry.h"
#include "kernels/gradient.h"
#include "kernels/transposed_scales.h"
#include "ops/moe/backward.h"

namespace gmg {
namespace {

// Scales or expanded values are written for a few experts at a time, but at least one.
constexpr int64_t kMaxBytes = 512 << 20;

// With fewer rows an expert, a sorted copy costs more than the plain GEMM's wider tiles save.
constexpr int kRowsForCopy = 1024;

class In16Bits : public Products {
 public:
  using Products::Products;

  int through_down(const LowRank& term, const SiluGradient& through) override {
    const bool went = times_weights(tokens(p_.dy), down_.weights, p_.layer.down_adapter, term,
                                    scratch_.h, through);
    const int width = down_.weights.k;
    if (!through.dz || slots_ == 0 || experts_ == 0 || width == 0 || width % 8 > 0) return 0;
    // The weights' layout decides whether the GEMM could, and must not change the bits.
    if (!went)
      add_silu_gradient(
          {through, dtype_, scratch_.h.values(), rows_.ends + experts_ - 1, slots_, width}, plan_);
    return SiluGradient::parts_of(width);
  }

  void weight_gradients() override {
    weight_gradient(p_.for_w2, p_.dy, scratch_.h, down_.weights.k, p_.for_w2.transposed);
    weight_gradient(p_.for_w13, up_.x, scratch_.dz, up_.weights.rows, !p_.for_w13.transposed);
  }

  void through_up(const LowRank& term) override {
    times_weights(scratch_.dz, up_.weights, p_.layer.up_adapter, term, scratch_.wide, {});
  }

 private:
  Operand operand(const RowView& rows, int width) const {
    Operand x = Operand::matrix(rows.data, dtype_, slots_, width, rows.stride);
    return x.gather = rows.token, x;
  }

  // The kernel that would run `gemm` fused, or null.
  const GemmKernel* fused_kernel(GemmProblem gemm) const {
    gemm.fused = true, gemm.epilogue.dtype = dtype_;
    return plan_.forces(kCopiedRows) ? nullptr : select_gemm_kernel(gemm, plan_);
  }

  // Settles whether `gemm` is fused. If not, and `of` gathers the rows of tokens, that operand
  // becomes a sorted copy.
  void settle(GemmProblem& gemm, Operand& of, const GemmKernel* kernel, bool needs_fusion) {
    gemm.fused =
        kernel &&
        (needs_fusion || plan_.forces(kernel->name) ||
         (of.gather && (p_.layer.rows_of_expert() < kRowsForCopy || plan_.forces(kGatheredRows))));
    gemm.epilogue.dtype = dtype_;
    if (!of.gather) return;
    plan_.note(kGatheredRows, gemm.fused), plan_.note(kCopiedRows, !gemm.fused);
    if (gemm.fused) return;
    const RowView& copy = scratch_.wide;
    if (std::exchange(copied_, of.data) != of.data) {
      add_gather({of.data, copy.values(), rows_.token, rows_.ends + experts_ - 1, slots_, hidden_,
                  copy.stride},
                 plan_);
    }
    of = gemm.split == Split::kK ? operand(copy, hidden_).transposed() : operand(copy, hidden_);
  }

  // out = x * w + term. Returns whether it went on `through` the activation.
  bool times_weights(const RowView& x, const Operand& w, const Adapter& adapter,
                     const LowRank& term, const RowView& out, const SiluGradient& through) {
    if (slots_ == 0 || experts_ == 0 || w.k == 0) return false;
    GemmProblem whole = gemm_over(rows_, operand(x, w.rows), w.transposed(), dtype_,
                                  {out.values(), dtype_}, out.stride);
    whole.promotes = false;
    if (!plan_.forces(kUnfused)) whole.epilogue.low_rank = term;
    const bool quantized = w.spec.is_quantized(),
               packed = quantized && !plan_.forces(kExpanded) && fused_kernel(whole);
    const ScaleBlocks blocks(whole.w);
    int64_t each = 0;  // an expert's scratch bytes
    if (packed) {
      whole.w.scale = scratch_.rest, whole.w.row_scale = nullptr, each = blocks.offset(1, 0, 0);
    } else if (quantized) {
      Operand plain = Operand::matrix(scratch_.rest, dtype_, w.rows, w.k, round_up(w.k, 8));
      plain.group_stride = each = w.rows * plain.row_stride;
      whole.w = plain.transposed(), plan_.note(kExpanded, true);
    }
    const GemmKernel* kernel = fused_kernel(whole);
    const bool adds = kernel && whole.epilogue.low_rank.rank > 0;
    if (!adds) whole.epilogue.low_rank = {};
    if (kernel && kernel->takes_silu_gradient(whole.w) && (adds || term.rank == 0))
      whole.epilogue.silu_gradient = through;
    settle(whole, whole.x, kernel, packed || adds || whole.epilogue.silu_gradient.dz);

    const int64_t room = p_.layer.workspace_bytes - scratch_.bytes;
    const int step = each > 0 ? std::min<int64_t>(room / each, experts_) : experts_;
    for (int first = 0; first < experts_; first += step) {
      GemmProblem gemm = whole;
      gemm.groups = gemm.w.groups = std::min(step, experts_ - first);
      gemm.sizes.data = rows_.ends + first;
      if (first > 0) gemm.first_row = rows_.ends + first - 1;
      if (adds) gemm.epilogue.low_rank.w = adapter.a.values_of(first);
      const Array to{scratch_.rest, dtype_};
      if (packed) {
        gemm.w.data = w.values_of(first);
        add_scale_transpose({w, blocks, first, gemm.groups, rows_.counts, to}, plan_);
      } else if (each > 0) {
        add_dequantize({w, first, gemm.groups, rows_.counts, to, round_up(w.k, 8)}, plan_);
      }
      plan_gemm(gemm, plan_);
    }
    if (!adds) plan_low_rank(adapter.transposed(), term, out, p_.layer, rows_, plan_);
    if (term.rank > 0) plan_.note(kUnfused, !adds);
    return whole.epilogue.silu_gradient.dz;
  }

  void weight_gradient(const WeightGradient& out, const void* of_tokens, const RowView& own,
                       int width, bool hidden_is_contiguous) {
    if (!out.matrices.data || experts_ == 0) return;
    GemmProblem gemm =
        outer_products(operand(tokens(of_tokens), hidden_).transposed(),
                       operand(own, width).transposed(), out.matrices, hidden_is_contiguous);
    settle(gemm, hidden_is_contiguous ? gemm.w : gemm.x, fused_kernel(gemm), false);
    plan_gemm(gemm, plan_);
  }

  const void* copied_ = nullptr;
};

}  // namespace

std::unique_ptr<Products> products_in_16_bits(const BackwardProblem& p,
                                              const BackwardScratch& scratch, Plan& plan) {
  return std::make_unique<In16Bits>(p, scratch, plan);
}

int64_t bytes_in_16_bits(const BackwardSizes& s) {
  if (!s.quantized) return 0;
  const int64_t values = 2 * round_up(s.w13_rows, 8) * round_up(s.hidden, 8),
                scales = ScaleBlocks::kMaxBytes * ceil_div(s.w13_rows, ScaleBlocks::kRows) *
                         ceil_div(s.hidden, ScaleBlocks::kRows);
  return std::max(
      {values, scales, std::min(s.experts * std::max(s.expands * values, scales), kMaxBytes)});
}

}  // namespace gmg
