"""The backward passes of the layer and of selection on the CPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._activations import ACTIVATIONS
from .._runtime.arguments import DIFFERENTIABLE, Layer, Rule
from .._weights import FP8_BLOCK, RawWeight, expert_values
from .experts import (
    Adapter,
    activate,
    activation_inputs,
    adapters_of,
    rounded,
    slots_by_expert,
    split_layer,
)
from .quantize import rounded_by_column, rounded_in_tiles
from .routing import biased, scores_of


def _through_activation(gradient: Tensor, y: Tensor, layer: Layer) -> Tensor:
    inputs, result = activation_inputs(y, layer), torch.empty_like(y)
    found = ACTIVATIONS[layer.activation].gradients(gradient, *inputs, *layer.activation_parameters)
    for place, one in zip(activation_inputs(result, layer), found, strict=True):
        place.copy_(one)
    return result


class _Linear(NamedTuple):
    """One of the two weights, with its adapter and the gradients to write."""

    weight: RawWeight
    adapter: Adapter | None
    fp8: bool
    for_weight: Tensor | None
    for_a: Tensor | None
    for_b: Tensor | None

    def forward(self, x: Tensor, expert: int) -> Tensor:
        y = x @ expert_values(self.weight, expert).T
        return y if self.adapter is None else y + self.adapter.term(x, expert)

    def input_gradient(self, dy: Tensor, expert: int) -> Tensor:
        values = expert_values(self.weight, expert)
        if self.fp8:
            values = rounded_in_tiles(values, FP8_BLOCK, FP8_BLOCK)
            return rounded_in_tiles(dy, 1, FP8_BLOCK) @ values
        dx = dy @ values
        return dx if self.adapter is None else dx + self.adapter.transposed().term(dy, expert)

    def write_gradients(self, x: Tensor, dy: Tensor, expert: int) -> None:
        if self.for_weight is not None:
            left, right = (rounded_by_column(t) if self.fp8 else t for t in (dy, x))
            self.for_weight[expert] = left.T @ right
        if self.adapter is not None and self.for_a is not None:
            self.for_a[expert] = self.adapter.transposed().projected(dy, expert).T @ x
        if self.adapter is not None and self.for_b is not None:
            self.for_b[expert] = dy.T @ self.adapter.projected(x, expert)


def fused_experts_backward(gradient: Tensor, preactivation: Tensor, *rest: Any) -> None:
    layer, w13, w2, (*others, fp8, _projections) = split_layer(rest)
    hidden, topk_weights, topk_ids = layer.hidden, layer.topk_weights, layer.topk_ids
    results, (first, second) = (
        others[: len(DIFFERENTIABLE)],
        adapters_of(others[len(DIFFERENTIABLE) :]),
    )
    for_hidden, for_w13, for_w2, for_weights, for_w13_bias, for_w2_bias, *for_adapters = results
    up = _Linear(w13, first, fp8, for_w13, *for_adapters[:2])
    down = _Linear(w2, second, fp8, for_w2, *for_adapters[2:])
    for result in results:
        if result is not None:
            result.zero_()

    top_k, weights = topk_ids.shape[-1], topk_weights.flatten()
    x, dy = (t.view(topk_ids.numel() // top_k, hidden.shape[-1]) for t in (hidden, gradient))
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert, slots, rows in slots_by_expert(topk_ids, layer.expert_map, len(layer.w13)):
        token, weight = slots // top_k, weights[slots, None].float()
        one, on_input = torch.ones_like(weight), layer.apply_router_weight_on_input
        before, after = (weight, one) if on_input else (one, weight)
        product, own, d_out = preactivation[rows].float(), x[token].float(), dy[token].float()
        if (overflowed := product.isinf()).any():
            product = torch.where(overflowed, up.forward(own, expert), product)
        y = product * before
        y = y if layer.w13_bias is None else y + layer.w13_bias[expert]
        active, d_active = activate(y, layer), down.input_gradient(d_out, expert)
        d_y = _through_activation(d_active * after, y, layer)
        d_product = rounded(d_y * before, x.dtype)

        if for_hidden is not None:
            total.index_add_(0, token, up.input_gradient(d_product, expert))
        up.write_gradients(own, d_product, expert)
        down.write_gradients(rounded(active * after, x.dtype), d_out, expert)
        if for_w13_bias is not None:
            for_w13_bias[expert] = d_y.sum(0)
        if for_w2_bias is not None:
            for_w2_bias[expert] = (d_out * after).sum(0)
        if for_weights is not None:
            d_weight = (d_y * product if on_input else d_active * active).sum(-1)
            if layer.w2_bias is not None and not on_input:
                d_weight += (d_out * layer.w2_bias[expert]).sum(-1)
            for_weights.view(-1)[slots] = d_weight.to(for_weights.dtype)
    if for_hidden is not None:
        for_hidden.copy_(total.view(hidden.shape))


def select_experts_backward(gradient: Tensor, logits: Tensor, *rest: Any) -> None:
    *routing, topk_ids, _workspace, for_logits, for_expert_scale, for_logit_bias = rest
    rule = Rule(*routing)
    z, ids = biased(logits, rule.logit_bias), topk_ids.long()
    scores = scores_of(z, rule.scoring)

    def spread(values: Tensor) -> Tensor:
        return torch.zeros_like(z).scatter_add_(-1, ids, values)

    shares, d_shares = scores.gather(-1, ids), gradient * rule.scale
    total = shares.sum(-1, keepdim=True) + 1e-20
    if rule.renormalize:
        shares = shares / total
    if for_expert_scale is not None:
        for_expert_scale.copy_(spread(d_shares * shares).sum(0))
    if rule.expert_scale is not None:
        d_shares = d_shares * rule.expert_scale.float()[ids]
    mean = (d_shares * shares).sum(-1, keepdim=True)
    d_scores = spread((d_shares - mean) / total if rule.renormalize else d_shares)

    if rule.scoring == 0:  # renormalising cancels softmax's own denominator
        d_z = scores * (d_scores if rule.renormalize else d_scores - mean)
    elif rule.scoring == 1:
        d_z = d_scores * scores * (-z).sigmoid()
    else:
        d_z = d_scores * (z.sigmoid() / (2 * scores)).masked_fill(scores == 0, 0)
    if for_logits is not None:
        for_logits.copy_(d_z)
    if for_logit_bias is not None:
        for_logit_bias.copy_(d_z.sum(0))
