// The layer for training: a forward pass that keeps the preactivation, and the backward pass.
//
// The preactivation has a row for each slot that is not empty, in the order of the stable sort. So
// the backward pass sorts again, and nothing else is kept for it.
#pragma once

#include "ops/moe/validate.h"

namespace gmg {

// The gradients to write. The work for an absent one is skipped.
struct GradientArguments {
  std::optional<Tensor> hidden, w13, w2, weights, w13_bias, w2_bias;

  auto fields() { return std::tie(hidden, w13, w2, weights, w13_bias, w2_bias); }
};

struct WeightGradient {
  Array matrices;
  bool transposed;
};

struct BackwardProblem {
  LayerProblem layer;
  const void* dy;
  Array for_hidden, for_weights, for_w13_bias, for_w2_bias;
  WeightGradient for_w13, for_w2;
};

int64_t saving_workspace_bytes(int64_t tokens, int64_t top_k, int64_t hidden, int64_t intermediate,
                               int experts);
int64_t backward_workspace_bytes(int64_t tokens, int64_t top_k, int64_t hidden,
                                 int64_t intermediate, int64_t w13_rows, int experts,
                                 bool quantized);

LayerProblem validate_saving_layer(const ExpertsArguments& arguments, const Tensor& workspace,
                                   const Tensor& out, const Tensor& preactivation);
BackwardProblem validate_backward(const Tensor& gradient, const Tensor& preactivation,
                                  const ExpertsArguments& arguments, const Tensor& workspace,
                                  const GradientArguments& gradients);

void run_saving_layer(const LayerProblem& problem, const Stream& stream);
void run_backward(const BackwardProblem& problem, const Stream& stream);

}  // namespace gmg
