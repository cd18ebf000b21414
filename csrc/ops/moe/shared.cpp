// How a shared expert runs: as one more of the layer's experts, or as a layer of its own.

#include "ops/moe/moe.h"

namespace gmg {
namespace {

bool has_experts_form(const LayerProblem& p) {
  return p.up.weights.matches(p.shared->w13) && p.down.weights.matches(p.shared->w2);
}

// A shared expert has no bias to append.
std::optional<LayerProblem> joined(LayerProblem p, const Plan& plan) {
  const SharedExpert& shared = *p.shared;
  if (!has_experts_form(p) || p.up.bias.data || p.down.bias.data || p.rank() > 0 ||
      p.up.slots.rule.top_k == kMaxTopK)
    return {};
  Plan trial{plan.gpu, plan.policy};
  choose_path(p, trial);
  const std::pair path(p.prefill, p.quantizes_x);
  p.up.weights.append(shared.w13), p.down.weights.append(shared.w2), p.up.slots.shared = true;
  choose_path(p, trial);
  // Prefill saves one preactivation, and gives the same bits if the shared expert runs apart.
  const bool saves = p.preactivation || shared.preactivation;
  const bool runs = path == std::pair(p.prefill, p.quantizes_x) && !(p.prefill && saves);
  return runs && !trial.forced_refused ? std::optional(p) : std::nullopt;
}

}  // namespace

LayerProblem shared_expert_alone(const LayerProblem& layer) {
  LayerProblem p = layer;
  p.router = {}, p.preactivation = layer.shared->preactivation;
  p.up.weights = layer.shared->w13, p.down.weights = layer.shared->w2;
  p.unaligned = layer.shared->unaligned;
  p.up.bias = p.down.bias = {}, p.up.weight_on_input = p.down.weight_on_input = false;
  p.up_adapter = p.down_adapter = {}, p.projections = nullptr;
  p.up.slots = {.tokens = layer.up.slots.tokens, .shared = true};
  return p;
}

std::vector<LayerProblem> passes_of(const LayerProblem& layer, Plan& plan) {
  LayerProblem p = layer.shared ? joined(layer, plan).value_or(layer) : layer;
  choose_path(p, plan);
  if (!p.shared || p.up.slots.shared) return {p};
  LayerProblem alone = shared_expert_alone(layer);
  // One that might have joined them keeps their precision, and so the same bits.
  if (p.prefill && has_experts_form(p))
    alone.quantizes = p.quantizes_x || p.rounds(p.up.weights) || p.rounds(p.down.weights);
  choose_path(alone, plan, p.prefill);
  p.down.accumulates = true;
  return {alone, p};
}

}  // namespace gmg
