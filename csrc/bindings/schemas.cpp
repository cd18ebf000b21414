// The raw operators. A schema lists the arguments of its validator, in order.

#include "bindings/op.h"
#include "common/check.h"
#include "ops/gemm/group_gemm.h"
#include "ops/gemm/planner.h"
#include "ops/gemm/validate.h"
#include "ops/moe/training.h"
#include "ops/moe/validate.h"
#include "ops/nvfp4_tiles/validate.h"
#include "ops/quantize/validate.h"
#include "ops/routing/validate.h"

namespace gmg {

namespace {

// WeightArguments, RoutingArguments and LayerOptions.
std::string weight(const char* name) {
  return concat("Tensor ", name, ", Tensor? ", name, "_scale, Tensor? ", name, "_row_scale, ");
}
constexpr const char* kRouting =
    "int top_k, int scoring, bool renormalize, float scale, Tensor? expert_scale, int num_groups, "
    "int top_groups, Tensor? selection_bias, Tensor? logit_bias, ";
constexpr const char* kLayer =
    "int activation, float limit, float alpha, float up_offset, Tensor? w13_bias, Tensor? w2_bias, "
    "bool interleaved, bool apply_router_weight_on_input, Tensor? expert_map, "
    "bool? quantize_activations, Tensor(a!) workspace, ";

}  // namespace

void define_ops() {
  define_op<validate_tiles, run_tiles>(
      "grouped_nvfp4_gemm_bf16_out",
      "Tensor input, Tensor weight, Tensor input_scale, Tensor weight_scale, Tensor alpha, "
      "Tensor tile_expert, int tile_rows, int input_scale_stride, int? weight_stride, "
      "int? weight_scale_stride, Tensor(a!) out, bool zero_skipped=False");
  define_op<validate_quantize_nvfp4, quantize_nvfp4>(
      "quantize_nvfp4_out",
      "Tensor x, Tensor(a!) packed, Tensor(b!) scales, Tensor(c!) global_scale, "
      "bool find_global_scale");
  define_op<validate_quantize_fp8, quantize_fp8>(
      "quantize_fp8_out",
      "Tensor x, int? block, Tensor(a!) data, Tensor(b!) scales, bool saturate=True");
  define_op<validate_round_through_fp8, round_through_fp8>(
      "_round_through_fp8_out", "Tensor input, int block, Tensor(a!) out");
  define_op<validate_router, run_router>(
      "dsv3_router_gemm_out", "Tensor hidden_states, Tensor router_weights, Tensor(a!) out");
  define_op<validate_select, run_select>(
      "select_experts_out",
      concat("Tensor logits, ", kRouting, "Tensor(a!) topk_weights, Tensor(b!) topk_ids"));
  define_op<validate_route, run_route>(
      "route_out", concat("Tensor hidden, Tensor router_weight, ", kRouting,
                          "Tensor(a!) logits, Tensor(b!) topk_weights, Tensor(c!) topk_ids"));
  define_explained_op<validate_grouped_mm, run_grouped_gemm, explain_grouped_gemm>(
      "grouped_mm_out", "Tensor a, Tensor b, Tensor? offs, Tensor? bias, Tensor(a!) out");
  define_explained_op<validate_scaled_grouped_mm, run_grouped_gemm, explain_grouped_gemm>(
      "scaled_grouped_mm_out",
      "Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? offs, Tensor? bias, "
      "bool use_fast_accum, Tensor(a!) out");
  define_explained_op<validate_fp8_group_gemm, run_grouped_gemm, explain_grouped_gemm>(
      "_moe_group_gemm_fp8_out", concat("Tensor input, Tensor input_scale, ", weight("weight"),
                                        "Tensor? expert_counts, Tensor(a!) out"));
  define_explained_op<validate_group_gemm, run_group_gemm, explain_group_gemm>(
      "moe_group_gemm_out",
      concat("Tensor input, ", weight("weight"), "Tensor? expert_counts, Tensor(a!) out"));
  define_op<validate_selection_gradient, run_selection_gradient>(
      "_select_experts_backward_out",
      concat("Tensor gradient, Tensor logits, ", kRouting,
             "Tensor topk_ids, Tensor(a!)? workspace, Tensor(b!)? logits_gradient, "
             "Tensor(c!)? expert_scale_gradient, Tensor(d!)? logit_bias_gradient"));

  const std::string moe = concat("Tensor hidden, Tensor router_weight, ", weight("w13"),
                                 weight("w2"), kRouting, kLayer, "Tensor(b!) out");
  define_op<validate_fused_moe<true>, run_layer>("fused_moe_out", moe);
  define_check<validate_fused_moe<false>>("_plan_fused_moe_out", moe);
  const std::string experts = concat("Tensor hidden, ", weight("w13"), weight("w2"),
                                     "Tensor topk_weights, Tensor topk_ids, ", kLayer);
  define_op<validate_fused_experts, run_layer>("fused_experts_out", experts + "Tensor(b!) out");
  define_op<validate_saving_layer, run_saving_layer>(
      "_fused_experts_saving_out", experts + "Tensor(b!) out, Tensor(c!) preactivation");
  define_op<validate_backward, run_backward>(
      "_fused_experts_backward_out",
      concat("Tensor gradient, Tensor preactivation, ", experts,
             "Tensor(b!)? hidden_gradient, Tensor(c!)? w13_gradient, Tensor(d!)? w2_gradient, "
             "Tensor(e!)? topk_weights_gradient, Tensor(f!)? w13_bias_gradient, "
             "Tensor(g!)? w2_bias_gradient"));
}

}  // namespace gmg
