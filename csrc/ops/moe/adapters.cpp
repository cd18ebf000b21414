// The steps that adapters add to a layer; see kernels/adapter.h.

#include "kernels/gradient.h"
#include "ops/moe/moe.h"

namespace gmg {

LowRank plan_projection(const Adapter& adapter, const RowView& x, const RowView& projected,
                        const LayerProblem& layer, const SortedRows& sorted, Plan& plan) {
  if (adapter.rank() == 0) return {};
  add_projection({layer.up.dtype, x, adapter.a, adapter.scale, sorted.ends, layer.slots(),
                  projected.values(), projected.stride},
                 plan);
  const Operand& b = adapter.b;
  return {projected.data,     b.data, b.k, int(projected.stride), int(b.row_stride / 2),
          int(b.k_stride / 2)};
}

void plan_low_rank(const Adapter& adapter, const LowRank& term, const RowView& out,
                   const LayerProblem& layer, const SortedRows& sorted, Plan& plan) {
  if (term.rank == 0 || adapter.b.groups == 0) return;
  const DType dtype = layer.up.dtype;
  GemmProblem gemm =
      gemm_over(sorted, Operand::matrix(term.x, dtype, layer.slots(), term.rank, term.x_stride),
                adapter.b, dtype, {out.values(), dtype}, out.stride);
  gemm.epilogue.accumulates = true;
  plan_gemm(gemm, plan);
}

void plan_unfused(const LayerProblem& p, const SlotSource& slots, const UnfusedRows& rows,
                  Plan& plan) {
  const SortedRows& sorted = rows.sorted;
  const DType dtype = p.up.dtype;
  const int experts = p.up.weights.groups;
  if (experts == 0) return;
  const auto multiply = [&](const RowView& x, const Operand& w, const Adapter& adapter, Array bias,
                            bool second, const RowView& out) {
    plan_group_gemm({.dtype = dtype,
                     .bias = bias,
                     .x = static_cast<const uint8_t*>(x.data),
                     .out = {out.values(), dtype},
                     .out_stride = int(out.stride),
                     .weights = w,
                     .source = RowSource::kCounts,
                     .rows = p.slots(),
                     .counts = {sorted.counts, DType::kInt32}},
                    plan);
    plan_low_rank(adapter, plan_projection(adapter, x, p.projection(second), p, sorted, plan), out,
                  p, sorted, plan);
  };
  const RowView x{rows.y.data, p.x.k};  // a sorted copy, until y takes its place
  add_gather(
      {p.x.data, x.values(), sorted.token, sorted.ends + experts - 1, p.slots(), p.x.k, x.stride},
      plan);
  multiply(x, p.up.weights, p.up_adapter, {}, false, rows.z);
  add_activation_gradient({.activation = p.up.activation,
                           .dtype = dtype,
                           .slots = p.slots(),
                           .top_k = slots.rule.top_k,
                           .width = p.down.weights.k,
                           .weight_on_input = p.up.weight_on_input,
                           .rows = sorted,
                           .source = slots,
                           .preactivation = rows.z.data,
                           .bias = p.up.bias,
                           .activation_rows = rows.h.values(),
                           .activation_stride = rows.h.stride},
                          plan);
  multiply(rows.h, p.down.weights, p.down_adapter, p.down.bias, true, rows.y);
}

}  // namespace gmg
