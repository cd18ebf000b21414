"""The expert GEMM and the MoE layer on the CPU."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._activations import ACTIVATIONS
from .._runtime.arguments import LORA, NO_LORA, Block, Layer, Rule, shared_layer
from .._weights import RawWeight, activation_block, expert_values, format_of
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


def _scaled(values: Tensor, scale: Tensor) -> Tensor:
    """`scale` has one value for each row, or one for each 128 values of a row."""
    if scale.shape[-1] != 1:
        scale = scale.repeat_interleave(FP8_BLOCK, -1)[..., : values.shape[-1]]
    return values.float() * scale


def moe_group_gemm_fp8(input: Tensor, input_scale: Tensor, *rest: Any) -> None:
    by_row = input_scale.dim() < input.dim()
    moe_group_gemm(_scaled(input, input_scale[..., None] if by_row else input_scale), *rest)


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """FP32 values as the GPU hands them from GEMM to GEMM: in 16 bits, unless they overflow."""
    narrow = values.to(dtype).float()
    return torch.where(narrow.isinf(), values, narrow)


class Adapter(NamedTuple):
    a: Tensor
    b: Tensor
    scale: float

    def projected(self, x: Tensor, expert: int) -> Tensor:
        return rounded(x.float() @ self.a[expert].float().T * self.scale, self.a.dtype)

    def term(self, x: Tensor, expert: int) -> Tensor:
        return self.projected(x, expert) @ self.b[expert].float().T

    def transposed(self) -> "Adapter":
        return Adapter(self.b.mT, self.a.mT, self.scale)


def adapters_of(lora: Sequence[Any]) -> list[Adapter | None]:
    """w13's and w2's, from the `LORA` of a `Block`."""
    return [None if lora[i] is None else Adapter(lora[i], lora[i + 1], lora[-1]) for i in (0, 2)]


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


def _sum_of_slots(
    layer: Layer,
    dtype: torch.dtype,
    invariant: bool,
    fp8_input: bool,
    preactivation: Tensor | None = None,
    lora: Sequence[Any] = NO_LORA,
) -> Tensor:
    """FP32 [T, H].

    torch sums and vectorises by the batch's size. So for batch invariance those steps are made in
    FP64, whose differences do not survive the rounding to FP32.
    """
    _, w13, w2, _ = split_layer(layer)
    up, down = adapters_of(lora)
    wide = torch.float64 if invariant else torch.float32

    def product(x: Tensor, weight: RawWeight, expert: int, rounds: bool = True) -> Tensor:
        format = format_of(weight)
        if rounds and layer.quantize_activations and format and format._fp8_activations:
            block = activation_block(weight) or x.shape[-1]
            x = rounded(rounded_through_fp8(x.float(), block), dtype)
        return (x.to(wide) @ expert_values(weight, expert).to(wide).T).float()

    top_k, weights = layer.topk_ids.shape[-1], layer.topk_weights.flatten()
    x = layer.hidden.view(layer.topk_ids.numel() // top_k, layer.hidden.shape[-1])
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert, slots, rows in slots_by_expert(layer.topk_ids, layer.expert_map, len(layer.w13)):
        token, weight = slots // top_k, weights[slots, None].float()
        y = product(x[token], w13, expert, not fp8_input)
        y = y if up is None else y + up.term(x[token], expert)
        if preactivation is not None:
            preactivation[rows] = y
        y = y * weight if layer.apply_router_weight_on_input else y
        y = y if layer.w13_bias is None else y + layer.w13_bias[expert]
        active = rounded(activate(y.to(wide), layer).float(), dtype)
        y = product(active, w2, expert)
        y = y if down is None else y + down.term(active, expert)
        y = y if layer.w2_bias is None else y + layer.w2_bias[expert]
        total.index_add_(0, token, y if layer.apply_router_weight_on_input else y * weight)
    return total


def _whole_block(
    layer: Layer,
    block: Block,
    out: Tensor,
    hidden_scale: Tensor | None = None,
    saved: tuple[Tensor | None, Tensor | None] = (None, None),
) -> None:
    if hidden_scale is not None:
        layer = layer._replace(hidden=_scaled(layer.hidden, hidden_scale).contiguous())
    how = out.dtype, block.batch_invariant, hidden_scale is not None
    total = _sum_of_slots(layer, *how, saved[0], tuple(block)[LORA])
    if block.shared_w13 is not None:
        gates = torch.ones(len(total), 1)
        if (gate := block.shared_gate) is not None:
            gates = (
                (layer.hidden.view_as(total).double() @ gate.double()[:, None]).sigmoid().float()
            )
        alone = shared_layer(layer, block, gates)
        alone = alone._replace(quantize_activations=layer.quantize_activations)
        total += _sum_of_slots(alone, *how, saved[1])
    out.copy_(total.view(out.shape))


def _split_block(rest: list[Any]) -> tuple[Block, Tensor | None]:
    """The block, and the tensor that may follow it. The dispatcher leaves out trailing defaults."""
    count = len(Block._fields)
    return Block(*rest[:count]), rest[count] if len(rest) > count else None


def fused_experts(*arguments: Any) -> None:
    layer, _, _, (out, *rest) = split_layer(arguments)
    block, hidden_scale = _split_block(rest)
    _whole_block(layer, block, out, hidden_scale)


def fused_experts_saving(*arguments: Any) -> None:
    """Also keeps each slot's w13 @ x for the backward pass, which projects its inputs again."""
    layer, _, _, (out, preactivation, *rest) = split_layer(arguments)
    block, shared_preactivation = _split_block(rest)
    _whole_block(layer, block, out, saved=(preactivation, shared_preactivation))


def fused_moe(hidden: Tensor, router_weight: Tensor, *rest: Any) -> None:
    end = 6 + len(Rule._fields)  # each weight is three arguments
    weights, rule, options = rest[:6], Rule(*rest[6:end]), rest[end:]
    layer, _, _, (out, *block) = split_layer((hidden, *weights, None, None, *options))
    logits = logits_of(hidden, router_weight, Block(*block).batch_invariant)
    topk_weights, topk_ids = selection(logits, rule)
    _whole_block(layer._replace(topk_weights=topk_weights, topk_ids=topk_ids), Block(*block), out)


def masked_experts(hidden: Tensor, *rest: Any) -> None:
    """The live rows, as tokens of one slot each."""
    weights, counts, options = rest[:6], rest[6], rest[7:]
    layer, _, _, (out, *others) = split_layer((hidden, *weights, None, None, *options))
    invariant, scale = any(others[:1]), others[1] if len(others) > 1 else None
    live = torch.arange(hidden.shape[1]) < counts[:, None]
    ids = live.nonzero()[:, :1]
    rows = hidden[live] if scale is None else _scaled(hidden[live], scale[live])
    layer = layer._replace(hidden=rows, topk_weights=torch.ones(ids.shape), topk_ids=ids)
    out[live] = _sum_of_slots(layer, out.dtype, invariant, scale is not None).to(out.dtype)
