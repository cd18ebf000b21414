// The backward pass's products in FP8, by DeepSeek-V3's recipe.
//
// Every operand is quantised along the axis that its product sums over. So dy and dz are quantised
// twice: by row for the products with the weights, and by column for the weights' gradients. The
// weights are quantised again, transposed, so that no copy of them waits for the backward pass.

#include "kernels/fp8_training.h"
#include "ops/moe/backward.h"

namespace gmg {
namespace {

int64_t padded(int64_t bytes) { return round_up(bytes, 16); }
int64_t blocks_in(int64_t values) { return ceil_div(values, kFp8Block); }

struct Fp8Scratch {
  Runs runs;
  Fp8Rows dy_by_row, dz_by_row, tokens_by_column, dz_by_column, h_by_column;
  uint8_t* codes;  // of one weight
  float* scales;
  int64_t bytes;

  Fp8Scratch(void* memory, const BackwardSizes& s) {
    Arena arena(memory);
    const int64_t most = s.slots / kFp8Block + std::min(s.experts, s.slots);
    const auto by_row = [&](int64_t width) {
      return Fp8Rows{arena.take<uint8_t>(s.slots * padded(width)),
                     arena.take<float>(s.slots * blocks_in(width)), padded(width)};
    };
    const auto by_column = [&](int64_t width) {
      return Fp8Rows{arena.take<uint8_t>(most * width * kFp8Block),
                     arena.take<float>(most * round_up(width, 32) / 2), round_up(width, 32)};
    };
    runs = {arena.take<int>(s.experts), arena.take<Runs::Run>(most), int(most)};
    dy_by_row = by_row(s.hidden), dz_by_row = by_row(s.w13_rows);
    tokens_by_column = by_column(s.hidden), dz_by_column = by_column(s.w13_rows);
    h_by_column = by_column(s.intermediate);
    codes = arena.take<uint8_t>(s.experts * padded(s.w13_rows) * padded(s.hidden));
    scales = arena.take<float>(s.experts * blocks_in(s.w13_rows) * blocks_in(s.hidden));
    bytes = arena.used();
  }
};

class InFp8 : public Products {
 public:
  using Products::Products;

  int through_down(const LowRank&, const SiluGradient& through) override {
    add_runs(rows_, experts_, own_.runs, plan_);
    quantize(tokens(p_.dy), hidden_, own_.dy_by_row, if_wanted(p_.for_w2, own_.tokens_by_column));
    times_weights(own_.dy_by_row, down_.weights, scratch_.h);
    // FP16's repair needs dz and h in 16 bits.
    went_through_ = through.dz && dtype_ == DType::kBFloat16 && width_ % kFp8Block == 0 &&
                    !plan_.forces(kUnfused);
    plan_.note(kUnfused, !went_through_);
    if (!went_through_) return 0;
    add_silu_gradient_quantize({scratch_.h.data, through.z, through.weight, through.dots, width_,
                                own_.runs, dz_by_row_, dz_by_column_, h_by_column_},
                               plan_);
    return width_ / kFp8Block;
  }

  void weight_gradients() override {
    if (!went_through_) quantize(scratch_.h, width_, {}, h_by_column_);
    weight_gradient(p_.for_w2, h_by_column_, width_, p_.for_w2.transposed);
    if (!went_through_) quantize(scratch_.dz, up_.weights.rows, dz_by_row_, dz_by_column_);
    quantize(tokens(up_.x), hidden_, {}, if_wanted(p_.for_w13, own_.tokens_by_column));
    weight_gradient(p_.for_w13, dz_by_column_, up_.weights.rows, !p_.for_w13.transposed,
                    spare_sms_);
  }

  void through_up(const LowRank&) override {
    times_weights(dz_by_row_, up_.weights, scratch_.wide, spare_sms_ > 0);
  }

 private:
  static Fp8Rows if_wanted(const WeightGradient& gradient, const Fp8Rows& rows) {
    return gradient.matrices.data ? rows : Fp8Rows{};
  }

  // The last weight's gradient leaves these to the quantiser of w13, which memory binds. The share
  // is measured to end both together.
  int spare_sms() const {
    const int64_t rows = p_.layer.rows_of_expert();
    if (!p_.for_w13.matrices.data || !p_.for_hidden.data || rows < 256) return 0;
    return int64_t{plan_.gpu.sms} * 270 / (rows + 580) / 2 * 2;
  }

  void quantize(const RowView& x, int width, const Fp8Rows& by_row, const Fp8Rows& by_column) {
    add_run_quantize({dtype_, x, width, own_.runs, by_row, by_column}, plan_);
  }

  void times_weights(const Fp8Rows& rows, const Operand& weights, const RowView& out,
                     bool beside = false) {
    const int n = weights.k, k = weights.rows;
    add_block_quantize({weights.transposed(), dtype_, own_.codes, padded(k), own_.scales, beside},
                       plan_);
    Operand x = Operand::matrix(rows.codes, DType::kE4M3, slots_, k, rows.stride),
            w = Operand::matrix(own_.codes, DType::kE4M3, n, k, padded(k));
    x.set_block_scales(rows.scales, 0, blocks_in(k), 1);
    w.groups = experts_, w.group_stride = n * w.row_stride, w.scale_rows = n;
    w.set_block_scales(own_.scales, blocks_in(n) * blocks_in(k), blocks_in(k), 1);
    plan_gemm(gemm_over(rows_, x, w, DType::kE4M3, {out.values(), dtype_}, out.stride), plan_);
  }

  void weight_gradient(const WeightGradient& out, const Fp8Rows& own, int width,
                       bool hidden_is_contiguous, int spare_sms = 0) {
    if (!out.matrices.data) return;
    const auto operand = [&](const Fp8Rows& of, int rows) {
      Operand runs =
          Operand::matrix(of.codes, DType::kE4M3, rows, own_.runs.most * kFp8Block, kFp8Block);
      return runs.set_block_scales(of.scales, 0, 1, of.stride / 2), runs;
    };
    GemmProblem gemm = outer_products(operand(own_.tokens_by_column, hidden_), operand(own, width),
                                      out.matrices, hidden_is_contiguous);
    gemm.sizes.data = own_.runs.ends, gemm.spare_sms = spare_sms;
    require(select_gemm_kernel(gemm, plan_), "precision",
            "\"fp8\" needs a GPU with FP8 kernels; got ", plan_.gpu.name);
    plan_gemm(gemm, plan_);
  }

  const Fp8Scratch own_{scratch_.rest, sizes_of(p_)};
  const int width_ = down_.weights.k, spare_sms_ = spare_sms();
  const Fp8Rows dz_by_row_ = p_.for_hidden.data ? own_.dz_by_row : Fp8Rows{},
                dz_by_column_ = if_wanted(p_.for_w13, own_.dz_by_column),
                h_by_column_ = if_wanted(p_.for_w2, own_.h_by_column);
  bool went_through_ = false;
};

}  // namespace

std::unique_ptr<Products> products_in_fp8(const BackwardProblem& p, const BackwardScratch& scratch,
                                          Plan& plan) {
  return std::make_unique<InFp8>(p, scratch, plan);
}

int64_t bytes_in_fp8(const BackwardSizes& sizes) { return Fp8Scratch(nullptr, sizes).bytes; }

}  // namespace gmg
