"""The layer over several ranks as one autograd function.

Being one node, it runs all its collectives in a fixed order, whichever gradients a rank asks for.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._autograd.block import GATE_RULE, _forward, hidden_term, shared_gradients
from .._autograd.common import in_places, refuse_second_order
from .._autograd.layer import Recipe, named_gradients, save_layer, saved_layer
from .._autograd.routing import _route_backward
from .._fp16 import Term
from .._precision import Training, take_for_masters, with_masters
from .._runtime.arguments import NO_LORA, Block, Layer
from ._agreement import Gradients
from ._call import Call
from ._exchange import Exchange, totals_of
from ._local import as_multiplied, parts_of, result_term, shared_part

_INPUTS = *Layer._fields, *Block._fields


def _unflattened(arguments: Any) -> Call:
    count = len(Layer._fields)
    return Call(Layer(*arguments[:count]), Block(*arguments[count:]))


def _term(part: Any, gradient: Tensor, layer: Layer, lora: Sequence[Any] = NO_LORA) -> Term:
    """Of the gradients that are summed, only `hidden`'s can be FP16."""
    return hidden_term(part, gradient, layer, lora) if part.dtype is torch.float16 else Term(part)


def _saving(part: Call, workspace: Tensor | None) -> tuple[Term, list[Tensor]]:
    """A part's term of the result, and what `_forward` saves for the backward pass."""
    part = as_multiplied(part)
    result, *saved = _forward(*part.layer, *part.block, workspace=workspace)
    return result_term(result, part), saved


def _through_gate(
    needs: set[str], totals: dict[str, Tensor], hidden: Tensor, gate: Tensor
) -> Tensor | None:
    """The gate's gradient. Its share of `hidden`'s is added to that total."""
    wanted = ["hidden" in needs, "shared_gate" in needs, False, False]
    if not any(wanted):
        return None
    ids = torch.zeros_like(totals["gates"], dtype=torch.int32)
    found = _route_backward(wanted, totals["gates"], ids, hidden, gate[None], *GATE_RULE)
    for_hidden, for_gate, _, _ = in_places(found, wanted)
    if for_hidden is not None:
        totals["hidden"] = totals["hidden"].view(hidden.shape) + for_hidden
    return None if for_gate is None else for_gate[0]


class ParallelExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        exchange: Exchange,
        anywhere: Gradients,
        workspace: Tensor | None,
        fp8: bool,
        anchor: Tensor | None,
        *arguments: Any,
    ) -> Tensor:
        """`anchor` wants a gradient where nothing else does, so that this rank has a backward.

        The `arguments` are the fields of a `Layer` and of a `Block`, and then the masters of a
        `Training`, which take the gradients of the weights that were rounded from them.
        """
        masters = arguments[len(_INPUTS) :]
        call = _unflattened(arguments[: len(_INPUTS)])._replace(training=Training(masters, fp8))
        given = call.layer
        main, apart = parts_of(call, exchange.slices_shared)
        local = exchange.dispatch(main)
        if call.dtype is torch.float16:  # so that the parts of their gradient are FP32
            local = local.with_layer(topk_weights=local.layer.topk_weights.float())
        term, (routed, shared, projections) = _saving(local, workspace)
        terms, shared_terms = {"result": term}, {}
        if apart is not None:
            shared_terms["result"], (shared, _, _) = _saving(apart, workspace)
        # The shared expert has this rank's tokens, and the others have those that came here.
        kept = (None, None) if call.shared_width is None else (shared, given.hidden)
        save_layer(ctx, routed, (projections, *kept, *local.layer, *call.block))
        ctx.exchange, ctx.fp8 = exchange, fp8
        ctx.in_fp32 = with_masters(masters)
        ctx.summed = {
            name: (getattr(given, name).shape, getattr(given, name).dtype)
            for name in ("hidden", "topk_weights")
            if getattr(anywhere, name)
        }
        total = totals_of(exchange, terms, shared_terms)["result"]
        return total.view(given.hidden.shape).to(call.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order(gradient)
        routed, (projections, shared, hidden, *arguments) = saved_layer(ctx)
        call = _unflattened(arguments)
        needs = {n for n, need in zip(_INPUTS, ctx.needs_input_grad[5:], strict=False) if need}
        names, layer = needs | ctx.summed.keys(), call.layer
        arrived = ctx.exchange.spread(gradient)
        recipe = Recipe(call.lora, projections, ctx.fp8, ctx.in_fp32)
        found = named_gradients(names, arrived, routed, layer, recipe)
        terms = {name: _term(found[name], arrived, layer, recipe.lora) for name in ctx.summed}
        shared_terms: dict[str, Term] = {}
        if shared is not None:
            if call.block.shared_gate is not None and names & {"hidden", "shared_gate"}:
                names.add("gates")
            alone = shared_part(call.with_layer(hidden=hidden)).layer
            for name, part in shared_gradients(names, gradient, shared, alone, recipe).items():
                if name in ("hidden", "gates"):
                    shared_terms[name] = _term(part, gradient, alone)
                else:
                    found[name] = part
        totals = totals_of(ctx.exchange, terms, shared_terms)
        if (gate := call.block.shared_gate) is not None:
            found["shared_gate"] = _through_gate(needs, totals, hidden, gate)
        for name, (shape, dtype) in ctx.summed.items():
            found[name] = totals[name].view(shape).to(dtype, copy=True)
        found = {name: found.get(name) for name in needs}
        for_masters = take_for_masters(found, ctx.in_fp32)
        return None, None, None, None, None, *[found.get(name) for name in _INPUTS], *for_masters
