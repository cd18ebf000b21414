"""`fused_experts` with a shared expert or batch invariance, as an autograd function.

The forward pass is one operator. Backward takes the shared expert as a layer of its own. Its gate
gets its gradient as a router with one expert would.
"""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from .. import _C, ops
from .._runtime.arguments import SHARED_W13, Block, Layer, shared_layer
from .._runtime.library import declarations, opaque_op
from .common import refuse_second_order
from .layer import (
    LAYER,
    hidden_term,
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


def shared_gradients(
    names: Container[str], gradient: Tensor, preactivation: Tensor, layer: Layer
) -> dict[str, Tensor]:
    """Those of `names` that come through the shared expert, which `layer` is."""
    wanted = [own for own, name in _SHARED.items() if name in names]
    found = named_gradients(wanted, gradient, preactivation, layer) if wanted else {}
    return {_SHARED[own]: found[own] for own in wanted}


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
        needs = [n for n, need in zip(_INPUTS, ctx.needs_input_grad[2:], strict=True) if need]
        layer, block = Layer(*rest[:_COUNT]), rest[_COUNT:]

        def widened(found: dict[str, Any], layer: Layer) -> dict[str, Any]:
            if ctx.widens and "hidden" in needs:
                found["hidden"] = hidden_term(found["hidden"], gradient, layer).whole()
            return found

        found = widened(named_gradients(needs, gradient, routed, layer), layer)
        if block[SHARED_W13] is not None:
            if gates is None:
                gates = gradient.new_ones((*gradient.shape[:-1], 1), dtype=torch.float32)
            alone = shared_layer(layer, block, gates)
            for name, part in widened(
                shared_gradients(needs, gradient, shared, alone), alone
            ).items():
                found[name] = found[name] + part if name == "hidden" else part
        for_wide = found.pop("hidden") if ctx.widens else None
        return None, for_wide, *[found.get(name) for name in _INPUTS]
