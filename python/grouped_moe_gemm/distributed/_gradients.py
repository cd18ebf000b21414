"""The layer over several ranks as one autograd function.

Being one node, it runs all its collectives in a fixed order, whichever gradients a rank asks for.
"""

from typing import Any

import torch
from torch import Tensor

from .._autograd.common import in_places, refuse_second_order
from .._autograd.layer import hidden_term, layer_gradients, save_layer, saved_layer, saving_forward
from .._fp16 import Term
from .._runtime.arguments import DIFFERENTIABLE, Layer
from ._agreement import Gradients
from ._exchange import Replicated, Sharded
from ._local import result_term


def _term(part: Any, gradient: Tensor, layer: list[Any]) -> Term:
    """Of the gradients that are summed, only `hidden`'s can be FP16."""
    return hidden_term(part, gradient, Layer(*layer)) if part.dtype is torch.float16 else Term(part)


class ParallelExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        exchange: Replicated | Sharded,
        anywhere: Gradients,
        workspace: Tensor | None,
        anchor: Tensor | None,
        *arguments: Any,
    ) -> Tensor:
        """`anchor` wants a gradient where nothing else does, so that this rank has a backward."""
        given = Layer(*arguments)
        layer = exchange.dispatch(given)
        if layer.hidden.dtype is torch.float16:  # so that the parts of their gradient are FP32
            layer = layer._replace(topk_weights=layer.topk_weights.float())
        part, preactivation = saving_forward(*layer, workspace=workspace)
        save_layer(ctx, preactivation, layer)
        ctx.exchange = exchange
        ctx.summed = {
            name: (getattr(given, name).shape, getattr(given, name).dtype)
            for name in ("hidden", "topk_weights")
            if getattr(anywhere, name)
        }
        (total,) = exchange.collect(result_term(part, layer))
        return total.view(given.hidden.shape).to(part.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order(gradient)
        preactivation, layer = saved_layer(ctx)
        needs = dict(zip(Layer._fields, ctx.needs_input_grad[4:], strict=True))
        wanted = [needs[name] or name in ctx.summed for name in DIFFERENTIABLE]
        gradient = ctx.exchange.spread(gradient)
        own = layer_gradients(wanted, gradient, preactivation, *layer)
        found = dict(zip(DIFFERENTIABLE, in_places(own, wanted), strict=True))
        parts = [_term(found[name], gradient, layer) for name in ctx.summed]
        totals = ctx.exchange.collect(*parts)
        for (name, (shape, dtype)), total in zip(ctx.summed.items(), totals, strict=True):
            found[name] = total.view(shape).to(dtype, copy=True)
        return None, None, None, None, *[found[n] if needs[n] else None for n in Layer._fields]
