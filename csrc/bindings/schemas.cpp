// The raw operators. A schema lists the arguments of its validator, in order.

#include "bindings/op.h"
#include "ops/moe/moe.h"
#include "ops/nvfp4_tiles/tiles.h"
#include "ops/quantize/quantize.h"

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
// BlockArguments.
constexpr const char* kBlock =
    ", Tensor? shared_w13=None, Tensor? shared_w13_scale=None, Tensor? shared_w13_row_scale=None, "
    "Tensor? shared_w2=None, Tensor? shared_w2_scale=None, Tensor? shared_w2_row_scale=None, "
    "Tensor? shared_gate=None, bool batch_invariant=False, "
    "Tensor? lora_a13=None, Tensor? lora_b13=None, Tensor? lora_a2=None, Tensor? lora_b2=None, "
    "float lora_scale=1.";

}  // namespace

void define_ops() {
  define_op<validate_tiles, plan_tiles>(
      "grouped_nvfp4_gemm_bf16_out",
      "Tensor input, Tensor weight, Tensor input_scale, Tensor weight_scale, Tensor alpha, "
      "Tensor tile_expert, int tile_rows, int input_scale_stride, int? weight_stride, "
      "int? weight_scale_stride, Tensor(a!) out, bool zero_skipped=False");
  define_op<validate_quantize_nvfp4, add_quantize_nvfp4>(
      "quantize_nvfp4_out",
      "Tensor x, Tensor(a!) packed, Tensor(b!) scales, Tensor(c!) global_scale, "
      "bool find_global_scale");
  define_op<validate_quantize_fp8, add_quantize_fp8>(
      "quantize_fp8_out",
      "Tensor x, int? block, Tensor(a!) data, Tensor(b!) scales, bool saturate=True");
  define_op<validate_round_through_fp8, add_quantize_fp8>(
      "_round_through_fp8_out", "Tensor input, int block, Tensor(a!) out");
  define_op<validate_quantize_blocks, add_block_quantize>(
      "_quantize_blocks_out", "Tensor weight, Tensor(a!) data, Tensor(b!) scales");
  define_op<validate_router, plan_router>(
      "dsv3_router_gemm_out",
      "Tensor hidden_states, Tensor router_weights, Tensor(a!) out, bool batch_invariant=False");
  define_op<validate_select, plan_select>(
      "select_experts_out",
      concat("Tensor logits, ", kRouting, "Tensor(a!) topk_weights, Tensor(b!) topk_ids"));
  define_op<validate_route, plan_route>(
      "route_out", concat("Tensor hidden, Tensor router_weight, ", kRouting,
                          "Tensor(a!) logits, Tensor(b!) topk_weights, Tensor(c!) topk_ids, ",
                          "bool batch_invariant=False"));
  define_op<validate_grouped_mm, plan_gemm>(
      "grouped_mm_out",
      "Tensor a, Tensor b, Tensor? offs, Tensor? bias, Tensor(a!) out, bool accumulate=False");
  define_op<validate_scaled_grouped_mm, plan_gemm>(
      "scaled_grouped_mm_out",
      "Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? offs, Tensor? bias, "
      "bool use_fast_accum, Tensor(a!) out");
  define_op<validate_fp8_group_gemm, plan_gemm>(
      "_moe_group_gemm_fp8_out", concat("Tensor input, Tensor input_scale, ", weight("weight"),
                                        "Tensor? expert_counts, Tensor(a!) out"));
  define_op<validate_group_gemm, plan_group_gemm>(
      "moe_group_gemm_out",
      concat("Tensor input, ", weight("weight"), "Tensor? expert_counts, Tensor(a!) out"));
  define_op<validate_matmul, plan_group_gemm>(
      "_matmul_out", "Tensor a, Tensor b, bool transposed, Tensor(a!) out");
  define_op<validate_selection_gradient, plan_selection_gradient>(
      "_select_experts_backward_out",
      concat("Tensor gradient, Tensor logits, ", kRouting,
             "Tensor topk_ids, Tensor(a!)? workspace, Tensor(b!)? logits_gradient, "
             "Tensor(c!)? expert_scale_gradient, Tensor(d!)? logit_bias_gradient"));

  define_op<validate_fused_moe, plan_layer>(
      "fused_moe_out", concat("Tensor hidden, Tensor router_weight, ", weight("w13"), weight("w2"),
                              kRouting, kLayer, "Tensor(b!) out", kBlock));
  const std::string experts = concat("Tensor hidden, ", weight("w13"), weight("w2"),
                                     "Tensor topk_weights, Tensor topk_ids, ", kLayer);
  define_op<validate_fused_experts, plan_layer>(
      "fused_experts_out",
      concat(experts, "Tensor(b!) out", kBlock, ", Tensor? hidden_scale=None"));
  define_op<validate_masked_experts, plan_layer>(
      "masked_experts_out",
      concat("Tensor hidden, ", weight("w13"), weight("w2"), "Tensor expert_counts, ", kLayer,
             "Tensor(b!) out, bool batch_invariant=False, Tensor? hidden_scale=None"));
  define_op<validate_saving_layer, plan_layer>(
      "_fused_experts_saving_out",
      concat(experts, "Tensor(b!) out, Tensor(c!) preactivation", kBlock,
             ", Tensor(d!)? shared_preactivation=None, "
             "Tensor(e!)? projections=None"));
  define_op<validate_backward, plan_backward>(
      "_fused_experts_backward_out",
      concat("Tensor gradient, Tensor preactivation, ", experts,
             "Tensor(b!)? hidden_gradient, Tensor(c!)? w13_gradient, Tensor(d!)? w2_gradient, "
             "Tensor(e!)? topk_weights_gradient, Tensor(f!)? w13_bias_gradient, "
             "Tensor(g!)? w2_bias_gradient, Tensor(h!)? lora_a13_gradient, "
             "Tensor(i!)? lora_b13_gradient, Tensor(j!)? lora_a2_gradient, "
             "Tensor(k!)? lora_b2_gradient, Tensor? lora_a13, Tensor? lora_b13, Tensor? lora_a2, "
             "Tensor? lora_b2, float lora_scale, bool fp8, Tensor? projections"));
}

}  // namespace gmg
