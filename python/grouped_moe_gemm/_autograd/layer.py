"""`fused_experts` as an autograd function.

`layer` stands for the fields of a `Layer`, as the plain tuple that autograd and operators pass.
"""

import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C, ops
from .._activations import ACTIVATIONS
from .._runtime.arguments import DIFFERENTIABLE, LORA, NO_LORA, Block, Layer, lora_ranks
from .._runtime.library import copying, declarations, opaque_op, packed
from .._runtime.support import has_hopper_kernels
from .common import in_places, present, refuse_second_order

saving_op = copying(ops._fused_experts_saving_out)
_backward = copying(ops._fused_experts_backward_out)

LAYER = declarations(ops.fused_experts_out, Layer._fields)
_HIDDEN, _W13, _W2, _IDS, _ACTIVATION = map(
    Layer._fields.index, ("hidden", "w13", "w2", "topk_ids", "activation")
)
_COUNT, _NAMES = len(Layer._fields), (*Layer._fields, *Block._fields[LORA], "fp8", "projections")
_DIFFERENTIABLE = tuple(map(_NAMES.index, DIFFERENTIABLE))


def sizes_of(layer: tuple[Any, ...]) -> tuple[int, int, int, int, int, int]:
    """T, k, H, I, the rows of w13 and E. An absent axis counts as 0, for the operator to refuse."""
    hidden, w13 = layer[_HIDDEN].shape, layer[_W13].shape
    top_k, rows = sum(layer[_IDS].shape[-1:]), sum(w13[1:2])
    intermediate = rows // 2 if ACTIVATIONS[layer[_ACTIVATION]].gated else rows
    return math.prod(hidden[:-1]), top_k, sum(hidden[-1:]), intermediate, rows, sum(w13[:1])


def new_results(*layer: Any) -> tuple[Tensor, Tensor]:
    hidden, rows = layer[_HIDDEN], sum(layer[_W13].shape[1:2])
    return hidden.new_empty(hidden.shape), hidden.new_empty(layer[_IDS].numel(), rows)


def offered_or_new(offered: Tensor | None, size: int, like: Tensor) -> Tensor:
    """`offered`, or a new workspace if it is absent or too small.

    One with any other fault goes on to the operator, which names it.
    """
    if offered is not None:
        sound = (
            offered.dtype == torch.uint8 and offered.dim() == 1 and offered.device == like.device
        )
        if not sound or len(offered) >= size:
            return offered
    return like.new_empty(size, dtype=torch.uint8)


def saving_workspace(layer: tuple[Any, ...], offered: Tensor | None, least: int = 0) -> Tensor:
    tokens, top_k, width, intermediate, _, experts = sizes_of(layer)
    size = max(_C.saving_workspace_bytes(tokens, top_k, width, intermediate, experts), least)
    return offered_or_new(offered, size, layer[_HIDDEN])


def saving_forward(*layer: Any, workspace: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The layer's result, and each slot's w13 @ x."""
    results = new_results(*layer)
    saving_op(*layer, saving_workspace(layer, workspace), *results)
    return results


class Recipe(NamedTuple):
    """What the backward pass knows beside the layer."""

    lora: Sequence[Any] = NO_LORA
    projections: Tensor | None = None  # which the forward pass saved for those adapters
    fp8: bool = False
    in_fp32: Container[str] = ()  # the weights whose gradients are FP32


PLAIN = Recipe()


def _new_gradients(
    wanted: list[bool], in_fp32: list[bool], arguments: tuple[Any, ...]
) -> list[Tensor | None]:
    """A weight's gradient has that weight's order, so that autograd has no cause to copy it."""

    def new(place: int, want: bool, wide: bool) -> Tensor | None:
        if not want or (like := arguments[place]) is None:
            return None
        dtype = torch.float32 if wide else like.dtype
        if place in (_W13, _W2) and like.stride(1) == 1 and like.stride(2) != 1:
            return like.new_empty(like.mT.shape, dtype=dtype).mT
        return like.new_empty(like.shape, dtype=dtype)

    return [new(*each) for each in zip(_DIFFERENTIABLE, wanted, in_fp32, strict=True)]


def layer_gradients(
    wanted: list[bool], in_fp32: list[bool], gradient: Tensor, preactivation: Tensor, *rest: Any
) -> list[Tensor]:
    """Those that are wanted of `DIFFERENTIABLE`. `rest` has the arguments of `_NAMES`."""
    layer, (*lora, fp8, projections) = rest[:_COUNT], rest[_COUNT:]
    hidden, (tokens, top_k, *sizes) = layer[_HIDDEN], sizes_of(layer)
    width, intermediate, rows, experts = sizes
    quantized = any(layer[place].dtype != hidden.dtype for place in (_W13, _W2))
    size = _C.backward_workspace_bytes(
        tokens * top_k, width, intermediate, rows, experts, sum(lora_ranks(lora)), fp8, quantized,
        quantized and not has_hopper_kernels(hidden.device),
    )  # fmt: skip
    results = _new_gradients(wanted, in_fp32, rest)
    workspace = hidden.new_empty(size, dtype=torch.uint8)
    _backward(packed(gradient), preactivation, *layer, workspace, *results, *lora, fp8, projections)
    return present(results)


_experts_forward = opaque_op(
    f"_fused_experts_saving({LAYER}) -> (Tensor, Tensor)", saving_forward, new_results
)
_experts_backward = opaque_op(
    "_fused_experts_gradients(bool[] wanted, bool[] in_fp32, Tensor gradient, "
    f"Tensor preactivation, {declarations(ops._fused_experts_backward_out, _NAMES)}) -> Tensor[]",
    layer_gradients,
    lambda wanted, in_fp32, gradient, saved, *rest: present(_new_gradients(wanted, in_fp32, rest)),
)


def save_layer(ctx: Any, preactivation: Tensor, layer: tuple[Any, ...]) -> None:
    ctx.save_for_backward(preactivation, *[x if isinstance(x, Tensor) else None for x in layer])
    ctx.numbers = [None if isinstance(x, Tensor) else x for x in layer]


def saved_layer(ctx: Any) -> tuple[Tensor, list[Any]]:
    preactivation, *tensors = ctx.saved_tensors
    return preactivation, [ctx.numbers[i] if x is None else x for i, x in enumerate(tensors)]


def named_gradients(
    names: Container[str],
    gradient: Tensor,
    preactivation: Tensor,
    layer: Sequence[Any],
    recipe: Recipe = PLAIN,
) -> dict[str, Any]:
    """For each name of `DIFFERENTIABLE`; None unless it is among `names`."""
    wanted = [name in names for name in DIFFERENTIABLE]
    in_fp32 = [name in recipe.in_fp32 for name in DIFFERENTIABLE]
    rest = *layer, *recipe.lora, recipe.fp8, recipe.projections
    found = in_places(_experts_backward(wanted, in_fp32, gradient, preactivation, *rest), wanted)
    return dict(zip(DIFFERENTIABLE, found, strict=True))


def input_gradients(
    needs: Sequence[bool], gradient: Tensor, preactivation: Tensor, layer: Sequence[Any]
) -> list[Tensor | None]:
    """For each field of `layer`."""
    names = [name for name, need in zip(Layer._fields, needs, strict=False) if need]
    found = named_gradients(names, gradient, preactivation, layer)
    return [found.get(name) for name in Layer._fields]


class Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, workspace: Tensor | None, *layer: Any) -> Tensor:
        if workspace is None or layer[_HIDDEN].is_meta:
            out, preactivation = _experts_forward(*layer)
        else:
            out, preactivation = saving_forward(*layer, workspace=workspace)
        save_layer(ctx, preactivation, layer)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order(gradient)
        return None, *input_gradients(ctx.needs_input_grad[1:], gradient, *saved_layer(ctx))
