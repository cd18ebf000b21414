// The parts of the backward pass; backward.cpp has its order.
#pragma once

#include <memory>

#include "ops/moe/moe.h"

namespace gmg {

struct BackwardScratch {
  SortedRows rows;
  RowView wide;  // sorted copies of dy and of x, and at last each slot's dx
  RowView h, dz;
  RowView projected;  // x, dz, h and dy side by side, each at its adapter's rank
  float* dots;
  bool* in_bf16;
  uint8_t* rest;  // for the products
  int64_t bytes;  // before that

  BackwardScratch(void* memory, const BackwardSizes& sizes);
};

// The pass's four large products.
class Products {
 public:
  Products(const BackwardProblem& p, const BackwardScratch& scratch, Plan& plan)
      : p_(p), scratch_(scratch), plan_(plan) {}
  virtual ~Products() = default;

  // Writes dh = dy[token] * w2 + `term` into h. If it can, it goes on `through` the activation, and
  // returns into how many parts it cut each row's dot product. Otherwise it returns 0.
  virtual int through_down(const LowRank& term, const SiluGradient& through) = 0;
  // From dz and h.
  virtual void weight_gradients() = 0;
  // Writes dz * w13 + `term` into wide.
  virtual void through_up(const LowRank& term) = 0;

 protected:
  RowView tokens(const void* data) const { return {data, hidden_, rows_.token}; }

  // Each expert's sum of the outer products of two kinds of rows, given transposed: one as wide as
  // the tokens, and one of the expert's own.
  GemmProblem outer_products(const Operand& of_tokens, const Operand& own, const Array& out,
                             bool hidden_is_contiguous) const {
    const Operand& w = hidden_is_contiguous ? of_tokens : own;
    GemmProblem gemm = gemm_over(rows_, hidden_is_contiguous ? own : of_tokens, w,
                                 w.spec.is_quantized() ? w.spec.element : dtype_, out, w.rows);
    gemm.groups = experts_, gemm.split = Split::kK, gemm.leaves_rest = false;
    return gemm;
  }

  const BackwardProblem& p_;
  const BackwardScratch& scratch_;
  Plan& plan_;
  const SkinnyGemm &up_ = p_.layer.up, &down_ = p_.layer.down;
  const SortedRows& rows_ = scratch_.rows;
  const DType dtype_ = up_.dtype;
  const int slots_ = p_.layer.slots(), experts_ = up_.weights.groups, hidden_ = up_.weights.k;
};

// Each has a function for the bytes that it needs from `rest` on.
std::unique_ptr<Products> products_in_16_bits(const BackwardProblem&, const BackwardScratch&,
                                              Plan&);
int64_t bytes_in_16_bits(const BackwardSizes& sizes);
// For at least one slot and one expert.
std::unique_ptr<Products> products_in_fp8(const BackwardProblem&, const BackwardScratch&, Plan&);
int64_t bytes_in_fp8(const BackwardSizes& sizes);

}  // namespace gmg
