"""`fused_experts` with a `Block` or a `Training`, as an autograd function.

The forward pass is one operator. Backward takes the shared expert as a layer of its own. Its gate
gets its gradient as a router with one expert would.
"""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C, ops
from .._fp16 import Term, term_of
from .._precision import layer_in_fp8, take_for_masters, with_masters
from .._runtime.arguments import (
    LORA,
    NO_LORA,
    SHARED_W13,
    WEIGHTS,
    Block,
    Layer,
    lora_ranks,
    shared_layer,
)
from .._runtime.library import declarations, opaque_op
from .common import refuse_second_order
from .layer import (
    LAYER,
    PLAIN,
    Recipe,
    named_gradients,
    new_results,
    save_layer,
    saved_layer,
    saving_op,
    saving_workspace,
    sizes_of,
)

GATE_RULE = 1, 1, False, 1.0, None, 1, 1, None, None  # top-1 by sigmoid, not renormalised
_COUNT = len(Layer._fields)
_INPUTS = "gates", *Layer._fields, *Block._fields
# The shared expert's inputs, by their names in its own layer.
_SHARED = {"hidden": "hidden", "w13": "shared_w13", "w2": "shared_w2", "topk_weights": "gates"}


def _new_results(*arguments: Any) -> tuple[Tensor, ...]:
    layer, block = arguments[:_COUNT], Block(*arguments[_COUNT:])
    rows = 0 if block.shared_w13 is None else sum(block.shared_w13.shape[1:2])
    out, routed = new_results(*layer)
    projections = out.new_empty(routed.shape[0], sum(lora_ranks(tuple(block)[LORA])))
    return out, routed, out.new_empty(sizes_of(layer)[0], rows), projections


def _forward(*arguments: Any, workspace: Tensor | None = None) -> tuple[Tensor, ...]:
    """The result, each slot's w13 @ x, each token's for the shared expert, and the projections."""
    layer, block = arguments[:_COUNT], Block(*arguments[_COUNT:])
    out, routed, shared, projections = results = _new_results(*arguments)
    tokens, top_k, width, intermediate, _, experts = sizes_of(layer)
    least = max(  # where the shared expert runs apart, and where it joins the others
        _C.saving_workspace_bytes(tokens, 1, width, shared.shape[1], 1),
        _C.saving_workspace_bytes(tokens, top_k + 1, width, intermediate, experts + 1),
    )
    saved = None if block[SHARED_W13] is None else shared
    saving_op(
        *layer, saving_workspace(layer, workspace, least), out, routed, *block, saved, projections
    )
    return results


_block_forward = opaque_op(
    f"_block_saving({LAYER}, {declarations(ops.fused_experts_out, Block._fields)}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _new_results,
)


def saving_block(
    layer: Layer, block: tuple[Any, ...], fp8: bool, workspace: Tensor | None
) -> tuple[Tensor, ...]:
    """`_forward`, in any of PyTorch's modes."""
    if fp8:
        layer, block = layer_in_fp8(layer, block)
    if workspace is None or layer.hidden.is_meta:
        results: tuple[Tensor, ...] = _block_forward(*layer, *block)
        return results
    return _forward(*layer, *block, workspace=workspace)


def hidden_term(
    for_hidden: Tensor, gradient: Tensor, layer: Layer, lora: Sequence[Any] = NO_LORA
) -> Term:
    """An FP16 `hidden`'s gradient as a term of a sum, for which it need not fit."""

    def again(ids: Tensor, scale: float) -> Tensor:
        few = layer._replace(topk_ids=ids)
        # The saved rows are in the order of all slots.
        _, saved, _, projections = _block_forward(*few, *tuple(Block())[: LORA.start], *lora)
        found = named_gradients(["hidden"], gradient * scale, saved, few, Recipe(lora, projections))
        part: Tensor = found["hidden"]
        return part

    return term_of(for_hidden, layer.topk_ids, again)


def shared_gradients(
    names: Container[str],
    gradient: Tensor,
    preactivation: Tensor,
    layer: Layer,
    recipe: Recipe = PLAIN,
) -> dict[str, Tensor]:
    """Those of `names` that come through the shared expert, which `layer` is."""
    wanted = [own for own, name in _SHARED.items() if name in names]
    recipe = Recipe(
        NO_LORA, None, recipe.fp8, [own for own in wanted if _SHARED[own] in recipe.in_fp32]
    )
    found = named_gradients(wanted, gradient, preactivation, layer, recipe) if wanted else {}
    return {_SHARED[own]: found[own] for own in wanted}


class WholeBlock(torch.autograd.Function):
    """`gates` [..., 1] is the shared expert's weight, which only backward reads. `wide` is `hidden`
    in FP32, if that takes its gradient; see `shares`. Then come a `Layer`, a `Block`, and the
    masters of a `Training`, which take the gradients of the weights that were rounded from them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        workspace: Tensor | None,
        fp8: bool,
        wide: Tensor | None,
        gates: Tensor | None,
        *rest: Any,
    ) -> Tensor:
        arguments, masters = rest[: -len(WEIGHTS)], rest[-len(WEIGHTS) :]
        out, routed, shared, projections = saving_block(
            Layer(*rest[:_COUNT]), arguments[_COUNT:], fp8, workspace
        )
        save_layer(ctx, routed, (shared, projections, gates, *arguments))
        ctx.widens, ctx.fp8 = wide is not None, fp8
        ctx.in_fp32 = with_masters(masters)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order(gradient)
        routed, (shared, projections, gates, *rest) = saved_layer(ctx)
        layer, block = Layer(*rest[:_COUNT]), rest[_COUNT:]
        inputs = zip(_INPUTS, ctx.needs_input_grad[3:], (gates, *rest), strict=False)
        needs = [name for name, need, given in inputs if need and given is not None]
        recipe = Recipe(block[LORA], projections, ctx.fp8, ctx.in_fp32)

        def widened(found: dict[str, Any], layer: Layer, lora: Sequence[Any]) -> dict[str, Any]:
            if ctx.widens and "hidden" in needs:
                found["hidden"] = hidden_term(found["hidden"], gradient, layer, lora).whole()
            return found

        found = widened(named_gradients(needs, gradient, routed, layer, recipe), layer, recipe.lora)
        if block[SHARED_W13] is not None:
            if gates is None:
                gates = gradient.new_ones((*gradient.shape[:-1], 1), dtype=torch.float32)
            alone = shared_layer(layer, block, gates)
            parts = shared_gradients(needs, gradient, shared, alone, recipe)
            for name, part in widened(parts, alone, NO_LORA).items():
                found[name] = found[name] + part if name == "hidden" else part
        for_wide = found.pop("hidden") if ctx.widens else None
        for_masters = take_for_masters(found, ctx.in_fp32)
        return None, None, for_wide, *[found.get(name) for name in _INPUTS], *for_masters
