"""`fused_experts` with a shared expert or batch invariance, as an autograd function.

The forward pass is one operator. Backward takes the shared expert as a layer of its own. Its gate
gets its gradient as a router with one expert would.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _C, ops
from .._runtime.arguments import SHARED_GATE, SHARED_W13, Block, Layer, shared_layer
from .._runtime.library import declarations, opaque_op
from .common import refuse_second_order
from .layer import (
    LAYER,
    hidden_term,
    input_gradients,
    new_results,
    save_layer,
    saved_layer,
    saving_op,
    saving_workspace,
    sizes_of,
)

GATE_RULE = 1, 1, False, 1.0, None, 1, 1, None, None  # top-1 by sigmoid, not renormalised
_COUNT = len(Layer._fields)
_WEIGHTS = Layer._fields.index("topk_weights")


def _new_results(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    layer, w13 = arguments[:_COUNT], Block(*arguments[_COUNT:]).shared_w13
    rows = 0 if w13 is None else sum(w13.shape[1:2])
    return *new_results(*layer), layer[0].new_empty(sizes_of(layer)[0], rows)


def _forward(*arguments: Any, workspace: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The result, each slot's w13 @ x, and each token's for the shared expert."""
    layer, block = arguments[:_COUNT], Block(*arguments[_COUNT:])
    out, routed, shared = results = _new_results(*arguments)
    tokens, top_k, width, intermediate, _, experts = sizes_of(layer)
    least = max(  # where the shared expert runs apart, and where it joins the others
        _C.saving_workspace_bytes(tokens, 1, width, shared.shape[1], 1),
        _C.saving_workspace_bytes(tokens, top_k + 1, width, intermediate, experts + 1),
    )
    saved = None if block[SHARED_W13] is None else shared
    saving_op(*layer, saving_workspace(layer, workspace, least), out, routed, *block, saved)
    return results


_block_forward = opaque_op(
    f"_block_saving({LAYER}, {declarations(ops.fused_experts_out, Block._fields)}) "
    "-> (Tensor, Tensor, Tensor)",
    _forward,
    _new_results,
)


class WholeBlock(torch.autograd.Function):
    """`gates` [..., 1] is the shared expert's weight, which only backward reads. `wide` is `hidden`
    in FP32, if that takes its gradient; see `shares`. Then come a `Layer` and a `Block`.
    """

    @staticmethod
    def forward(
        ctx: Any, workspace: Tensor | None, wide: Tensor | None, gates: Tensor | None, *rest: Any
    ) -> Tensor:
        if workspace is None or rest[0].is_meta:
            out, routed, shared = _block_forward(*rest)
        else:
            out, routed, shared = _forward(*rest, workspace=workspace)
        save_layer(ctx, routed, (shared, gates, *rest))
        ctx.widens = wide is not None
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order(gradient)
        routed, (shared, gates, *rest) = saved_layer(ctx)
        _, _, wants_gates, *needs = ctx.needs_input_grad
        layer, block = Layer(*rest[:_COUNT]), rest[_COUNT:]

        def through(layer: Layer, saved: Tensor, needs: list[bool]) -> list[Tensor | None]:
            found = input_gradients(tuple(needs), gradient, saved, list(layer))
            if ctx.widens and found[0] is not None:
                found[0] = hidden_term(found[0], gradient, layer).whole()
            return found

        for_hidden, *for_layer = through(layer, routed, needs[:_COUNT])
        for_block: list[Tensor | None] = [None] * len(block)
        for_gates = None
        wanted = [needs[0], *needs[_COUNT : _COUNT + SHARED_GATE], wants_gates]
        if block[SHARED_W13] is not None and any(wanted):
            if gates is None:
                gates = gradient.new_ones((*gradient.shape[:-1], 1), dtype=torch.float32)
            wanted += [False] * (_COUNT - len(wanted))
            found = through(shared_layer(layer, block, gates), shared, wanted)
            for_block[:SHARED_GATE], for_gates = found[1:_WEIGHTS], found[_WEIGHTS]
            if for_hidden is not None and found[0] is not None:
                for_hidden = for_hidden + found[0]
        for_wide, for_hidden = (for_hidden, None) if ctx.widens else (None, for_hidden)
        return None, for_wide, for_gates, for_hidden, *for_layer, *for_block
