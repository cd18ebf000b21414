"""The expert GEMM and the MoE layer on the CPU."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._activations import ACTIVATIONS
from .._runtime.arguments import Layer, Rule
from .._weights import RawWeight, expert_values, format_of
from .._weights.fp8 import FP8_BLOCK
from .quantize import rounded_through_fp8
from .routing import logits_of, selection


def moe_group_gemm(input: Tensor, *rest: Any) -> None:
    weight, (expert_counts, out) = rest[:3], rest[3:]
    rows, first = input.shape[-2], 0
    counts = [rows] * len(input) if expert_counts is None else expert_counts.tolist()
    out.zero_()
    for expert, count in enumerate(counts):
        x, y = (input[expert], out[expert]) if input.dim() == 3 else (input[first:], out[first:])
        count = min(max(count, 0), len(x))
        if count:
            y[:count] = x[:count].float() @ expert_values(weight, expert).T
        first += count


def matmul(a: Tensor, b: Tensor, transposed: bool, out: Tensor) -> None:
    out.copy_(a.float() @ (b if transposed else b.T).float().contiguous().T)


def moe_group_gemm_fp8(input: Tensor, input_scale: Tensor, *rest: Any) -> None:
    if input_scale.dim() == input.dim():
        factors = input_scale.repeat_interleave(FP8_BLOCK, -1)[..., : input.shape[-1]]
    else:
        factors = input_scale[..., None]
    moe_group_gemm(input.float() * factors, *rest)


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """FP32 values as the GPU hands them from GEMM to GEMM: in 16 bits, unless they overflow."""
    narrow = values.to(dtype).float()
    return torch.where(narrow.isinf(), values, narrow)


def activation_inputs(y: Tensor, layer: Layer) -> tuple[Tensor, ...]:
    """Views of gate and up, or of up alone."""
    if not ACTIVATIONS[layer.activation].gated:
        return (y,)
    return (y[:, 0::2], y[:, 1::2]) if layer.interleaved else y.tensor_split(2, -1)


def activate(y: Tensor, layer: Layer) -> Tensor:
    inputs = activation_inputs(y, layer)
    return ACTIVATIONS[layer.activation].value(*inputs, *layer.activation_parameters)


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


def split_layer(arguments: tuple[Any, ...]) -> tuple[Layer, RawWeight, RawWeight, tuple[Any, ...]]:
    """The layer, its w13 and w2, and the outputs, which follow the workspace."""
    count = len(Layer._fields)
    layer = Layer(*arguments[:count])
    w13 = layer.w13, layer.w13_scale, layer.w13_row_scale
    w2 = layer.w2, layer.w2_scale, layer.w2_row_scale
    return layer, w13, w2, arguments[count + 1 :]


def fused_experts(*arguments: Any) -> None:
    """A second output, if there is one, receives each slot's w13 @ x for the backward pass."""
    layer, w13, w2, (out, *saved) = split_layer(arguments)
    hidden, topk_weights, topk_ids = layer.hidden, layer.topk_weights, layer.topk_ids

    def product(x: Tensor, weight: RawWeight, expert: int) -> Tensor:
        if layer.quantize_activations and (format := format_of(weight)) and format._fp8_activations:
            block = x.shape[-1] if weight[1] is None else FP8_BLOCK
            x = rounded(rounded_through_fp8(x.float(), block), hidden.dtype)
        return x.float() @ expert_values(weight, expert).T

    top_k = topk_ids.shape[-1]
    x, weights = hidden.view(topk_ids.numel() // top_k, hidden.shape[-1]), topk_weights.flatten()
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert, slots, rows in slots_by_expert(topk_ids, layer.expert_map, len(layer.w13)):
        token, weight = slots // top_k, weights[slots, None].float()
        y = product(x[token], w13, expert)
        for preactivation in saved:
            preactivation[rows] = y
        y = y * weight if layer.apply_router_weight_on_input else y
        y = y if layer.w13_bias is None else y + layer.w13_bias[expert]
        y = product(rounded(activate(y, layer), x.dtype), w2, expert)
        y = y if layer.w2_bias is None else y + layer.w2_bias[expert]
        total.index_add_(0, token, y if layer.apply_router_weight_on_input else y * weight)
    out.copy_(total.view(out.shape))


def fused_moe(hidden: Tensor, router_weight: Tensor, *rest: Any) -> None:
    end = 6 + len(Rule._fields)  # each weight is three arguments
    weights, rule, options = rest[:6], Rule(*rest[6:end]), rest[end:]
    chosen = selection(logits_of(hidden, router_weight), rule)
    fused_experts(hidden, *weights, *(part.contiguous() for part in chosen), *options)
