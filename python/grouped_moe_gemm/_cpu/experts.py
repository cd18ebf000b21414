"""The expert GEMM and the MoE layer on the CPU."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._operand import FP8_BLOCK, Operand
from .quantize import rounded_through_fp8
from .routing import logits_of, selection

_ROUTING_ARGUMENTS = 9


class Options(NamedTuple):
    activation: int
    limit: float
    alpha: float
    up_offset: float
    w13_bias: Tensor | None
    w2_bias: Tensor | None
    interleaved: bool
    weight_on_input: bool
    expert_map: Tensor | None
    quantize_activations: bool | None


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


def gate_and_up(y: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (y[:, 0::2], y[:, 1::2]) if interleaved else y.tensor_split(2, -1)


def activate(y: Tensor, options: Options) -> Tensor:
    if options.activation == 2:
        return y.relu().square()
    gate, up = gate_and_up(y, options.interleaved)
    if options.activation == 1:
        return F.gelu(gate, approximate="tanh") * up
    gate, up = gate.clamp_max(options.limit), up.clamp(-options.limit, options.limit)
    return gate * (options.alpha * gate).sigmoid() * (up + options.up_offset)


def slots_by_expert(
    topk_ids: Tensor, expert_map: Tensor | None, experts: int
) -> Iterator[tuple[int, Tensor, slice]]:
    """Each busy local expert, its slots, and their rows in the stable order by expert."""
    ids, first = topk_ids.flatten().long(), 0
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.full_like(ids, -1).masked_scatter(known, expert_map[ids[known]].long())
    for expert in ids[(ids >= 0) & (ids < experts)].unique().tolist():
        slots = (ids == expert).nonzero()[:, 0]
        yield expert, slots, slice(first, first + len(slots))
        first += len(slots)


def layer_arguments(
    arguments: tuple[Any, ...],
) -> tuple[Operand, Operand, Tensor, Tensor, Options, tuple[Any, ...]]:
    """From what follows `hidden`: w13, w2, weights, ids, options and the outputs."""
    w13, w2, options = Operand(*arguments[:3]), Operand(*arguments[3:6]), Options(*arguments[8:18])
    return w13, w2, arguments[6], arguments[7], options, arguments[19:]  # less the workspace


def fused_experts(hidden: Tensor, *rest: Any) -> None:
    """A second output, if there is one, receives each slot's w13 @ x for the backward pass."""
    w13, w2, topk_weights, topk_ids, options, (out, *saved) = layer_arguments(rest)

    def product(x: Tensor, weight: Operand, expert: int) -> Tensor:
        if options.quantize_activations and weight.data.dtype == torch.float8_e4m3fn:
            x = rounded_through_fp8(x, x.shape[-1] if weight.scale is None else FP8_BLOCK)
        return x.float() @ weight.expert(expert).T

    top_k = topk_ids.shape[-1]
    x, weights = hidden.view(topk_ids.numel() // top_k, hidden.shape[-1]), topk_weights.flatten()
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert, slots, rows in slots_by_expert(topk_ids, options.expert_map, len(w13.data)):
        token, weight = slots // top_k, weights[slots, None].float()
        y = product(x[token], w13, expert)
        for preactivation in saved:
            preactivation[rows] = y
        y = y * weight if options.weight_on_input else y
        y = y if options.w13_bias is None else y + options.w13_bias[expert]
        y = product(activate(y, options).to(x.dtype), w2, expert)
        y = y if options.w2_bias is None else y + options.w2_bias[expert]
        total.index_add_(0, token, y if options.weight_on_input else y * weight)
    out.copy_(total.view(out.shape))


def fused_moe(hidden: Tensor, router_weight: Tensor, *rest: Any) -> None:
    weights, routing, options = (
        rest[:6],
        rest[6 : 6 + _ROUTING_ARGUMENTS],
        rest[6 + _ROUTING_ARGUMENTS :],
    )
    chosen = selection(logits_of(hidden, router_weight), *routing)
    fused_experts(hidden, *weights, *(part.contiguous() for part in chosen), *options)
