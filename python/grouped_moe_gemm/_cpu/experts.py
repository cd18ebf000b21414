"""The expert GEMM and the MoE layer on the CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._operand import FP8_BLOCK, Operand
from .quantize import rounded_through_fp8
from .routing import logits_of, selection

_ROUTING_ARGUMENTS = 9


def moe_group_gemm(input: Tensor, *rest: Any) -> None:
    weight, (expert_counts, out) = Operand(*rest[:3]), rest[3:]
    rows, first = input.shape[-2], 0
    counts = [rows] * len(input) if expert_counts is None else expert_counts.tolist()
    out.zero_()
    for expert, count in enumerate(counts):
        x, y = (input[expert], out[expert]) if input.dim() == 3 else (input[first:], out[first:])
        count = min(max(count, 0), len(x))
        if count:
            y[:count] = x[:count].float() @ weight.expert(expert).T
        first += count


def moe_group_gemm_fp8(input: Tensor, input_scale: Tensor, *rest: Any) -> None:
    if input_scale.dim() == input.dim():
        factors = input_scale.repeat_interleave(FP8_BLOCK, -1)[..., : input.shape[-1]]
    else:
        factors = input_scale[..., None]
    moe_group_gemm(input.float() * factors, *rest)


def _activate(
    y: Tensor, activation: int, limit: float, alpha: float, up_offset: float, interleaved: bool
) -> Tensor:
    if activation == 2:
        return y.relu().square()
    gate, up = (y[:, 0::2], y[:, 1::2]) if interleaved else y.tensor_split(2, -1)
    if activation == 1:
        return F.gelu(gate, approximate="tanh") * up
    gate = gate.clamp_max(limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + up_offset)


def _layer(
    hidden: Tensor,
    w13: Operand,
    w2: Operand,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: int,
    limit: float,
    alpha: float,
    up_offset: float,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    interleaved: bool,
    apply_router_weight_on_input: bool,
    expert_map: Tensor | None,
    quantize_activations: bool,
    workspace: Tensor,
    out: Tensor,
) -> None:
    if hidden.numel() == 0:
        return

    def product(x: Tensor, weight: Operand, expert: int) -> Tensor:
        if quantize_activations and weight.data.dtype == torch.float8_e4m3fn:
            x = rounded_through_fp8(x, x.shape[-1] if weight.scale is None else FP8_BLOCK)
        return x.float() @ weight.expert(expert).T

    x = hidden.view(-1, hidden.shape[-1])
    weights, ids = topk_weights.view(len(x), -1).float(), topk_ids.view(len(x), -1).long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.full_like(ids, -1).masked_scatter(known, expert_map[ids[known]].long())
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids[(ids >= 0) & (ids < len(w13.data))].unique().tolist():
        token, place = (ids == expert).nonzero(as_tuple=True)
        weight = weights[token, place, None]
        y = product(x[token], w13, expert) * (weight if apply_router_weight_on_input else 1)
        y = y if w13_bias is None else y + w13_bias[expert]
        y = _activate(y, activation, limit, alpha, up_offset, interleaved).to(x.dtype)
        y = product(y, w2, expert)
        y = y if w2_bias is None else y + w2_bias[expert]
        total.index_add_(0, token, y if apply_router_weight_on_input else y * weight)
    out.copy_(total.view(out.shape))


def fused_experts(hidden: Tensor, *rest: Any) -> None:
    _layer(hidden, Operand(*rest[:3]), Operand(*rest[3:6]), *rest[6:])


def fused_moe(hidden: Tensor, router_weight: Tensor, *rest: Any) -> None:
    weights, routing, options = (
        rest[:6],
        rest[6 : 6 + _ROUTING_ARGUMENTS],
        rest[6 + _ROUTING_ARGUMENTS :],
    )
    chosen = selection(logits_of(hidden, router_weight), *routing)
    fused_experts(hidden, *weights, *(part.contiguous() for part in chosen), *options)
