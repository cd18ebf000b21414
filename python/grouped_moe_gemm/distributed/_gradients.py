"""The layer over several ranks as one autograd function.

Being one node, it runs all its collectives in a fixed order, whichever gradients a rank asks for.
"""

from typing import Any

import torch
from torch import Tensor

from .._autograd.block import GATE_RULE, _forward, hidden_term, shared_gradients
from .._autograd.common import in_places, refuse_second_order
from .._autograd.layer import named_gradients, save_layer, saved_layer
from .._autograd.routing import _route_backward
from .._fp16 import Term
from .._runtime.arguments import Block, Layer
from ._agreement import Gradients
from ._call import Call
from ._exchange import Exchange, totals_of
from ._local import parts_of, result_term, shared_part

_INPUTS = *Layer._fields, *Block._fields


def _unflattened(arguments: Any) -> Call:
    count = len(Layer._fields)
    return Call(Layer(*arguments[:count]), Block(*arguments[count:]))


def _term(part: Any, gradient: Tensor, layer: Layer) -> Term:
    """Of the gradients that are summed, only `hidden`'s can be FP16."""
    return hidden_term(part, gradient, layer) if part.dtype is torch.float16 else Term(part)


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
        anchor: Tensor | None,
        *arguments: Any,
    ) -> Tensor:
        """`anchor` wants a gradient where nothing else does, so that this rank has a backward.

        The `arguments` are the fields of a `Layer` and of a `Block`.
        """
        call = _unflattened(arguments)
        given = call.layer
        main, apart = parts_of(call, exchange.slices_shared)
        local = exchange.dispatch(main)
        if call.dtype is torch.float16:  # so that the parts of their gradient are FP32
            local = local.with_layer(topk_weights=local.layer.topk_weights.float())
        part, routed, shared, _ = _forward(*local.layer, *local.block, workspace=workspace)
        terms, shared_terms = {"result": result_term(part, local)}, {}
        if apart is not None:
            part, shared, *_ = _forward(*apart.layer, *apart.block, workspace=workspace)
            shared_terms["result"] = result_term(part, apart)
        # The shared expert has this rank's tokens, and the others have those that came here.
        kept = (None, None) if call.shared_width is None else (shared, given.hidden)
        save_layer(ctx, routed, (*kept, *local.layer, *call.block))
        ctx.exchange = exchange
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
        routed, (shared, hidden, *arguments) = saved_layer(ctx)
        call = _unflattened(arguments)
        needs = {n for n, need in zip(_INPUTS, ctx.needs_input_grad[4:], strict=True) if need}
        names, layer = needs | ctx.summed.keys(), call.layer
        arrived = ctx.exchange.spread(gradient)
        found = named_gradients(names, arrived, routed, layer)
        terms = {name: _term(found[name], arrived, layer) for name in ctx.summed}
        shared_terms: dict[str, Term] = {}
        if shared is not None:
            if call.block.shared_gate is not None and names & {"hidden", "shared_gate"}:
                names.add("gates")
            alone = shared_part(call.with_layer(hidden=hidden)).layer
            for name, part in shared_gradients(names, gradient, shared, alone).items():
                if name in ("hidden", "gates"):
                    shared_terms[name] = _term(part, gradient, alone)
                else:
                    found[name] = part
        totals = totals_of(ctx.exchange, terms, shared_terms)
        if (gate := call.block.shared_gate) is not None:
            found["shared_gate"] = _through_gate(needs, totals, hidden, gate)
        for name, (shape, dtype) in ctx.summed.items():
            found[name] = totals[name].view(shape).to(dtype, copy=True)
        return None, None, None, None, *[found.get(n) if n in needs else None for n in _INPUTS]
