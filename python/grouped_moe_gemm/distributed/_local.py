"""What one rank computes by itself: its terms of the ranks' sum."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._autograd.block import GATE_RULE
from .._autograd.layer import sizes_of
from .._autograd.routing import _route_forward
from .._fp16 import Term, term_of
from .._moe import _fused_experts
from .._precision import layer_in_fp8
from .._runtime.arguments import BATCH_INVARIANT, Block, shared_layer
from .._weights import format_of
from ._call import Call, workspace_for


def _plain_if_empty(call: Call) -> Call:
    """A rank that holds no weights needs the kernels of no quantised format."""
    layer = call.layer
    if layer.w13.numel() or layer.w2.numel():
        return call
    _, _, width, intermediate, rows, experts = sizes_of(layer)
    shapes = {"w13": (experts, rows, width), "w2": (experts, width, intermediate)}
    changes: dict[str, Any] = {"quantize_activations": None}
    for name, shape in shapes.items():
        if getattr(layer, name).dtype != call.dtype:
            changes |= {f"{name}_scale": None, f"{name}_row_scale": None}
            changes[name] = layer.hidden.new_empty(shape, dtype=call.dtype)
    return call.with_layer(**changes)


def routed_part(call: Call) -> Call:
    """`call` without its shared expert."""
    block = Block._make((*Block()[:BATCH_INVARIANT], *call.block[BATCH_INVARIANT:]))
    return _plain_if_empty(call._replace(block=block))


def shared_part(call: Call) -> Call:
    """The shared expert as a layer of one expert, without adapters. Its gate is a router."""
    hidden, block, gate = call.layer.hidden, call.block, call.block.shared_gate
    if gate is None or call.hidden_scale is not None:
        weights = hidden.new_ones((*hidden.shape[:-1], 1), dtype=torch.float32)
    else:
        weights, _ = _route_forward(hidden, gate[None], *GATE_RULE, block.batch_invariant)
    layer = shared_layer(call.layer, block, weights)
    w13 = layer.w13, layer.w13_scale, layer.w13_row_scale
    w2 = layer.w2, layer.w2_scale, layer.w2_row_scale
    if any(format and format._fp8_activations for format in map(format_of, (w13, w2))):
        layer = layer._replace(quantize_activations=call.layer.quantize_activations)
    alone = call._replace(layer=layer)
    if gate is not None and call.hidden_scale is not None and call.shared_width:
        # A router takes no FP8 input. So it stays the shared expert, beside an empty slot.
        return alone.with_layer(topk_ids=layer.topk_ids - 1)
    return _plain_if_empty(alone._replace(block=Block(batch_invariant=block.batch_invariant)))


def parts_of(call: Call, sliced: bool) -> tuple[Call, Call | None]:
    """The call with the routed experts, and one for the shared expert if that is not in it.

    A `sliced` shared expert is a term of the ranks' sum as they are, so one call can run both.
    """
    if call.shared_width is None:
        return _plain_if_empty(call), None
    if sliced and call.shared_width and call.layer.w13.numel():
        return call, None
    return routed_part(call), shared_part(call)


def as_multiplied(part: Call) -> Call:
    """One of `parts_of`, with the weights that its forward pass multiplies."""
    if not part.training.fp8 or not part.layer.w13.numel():
        return part
    return Call(*layer_in_fp8(part.layer, part.block))


def run_call(call: Call, workspace: Tensor) -> Tensor:
    result = call.new_result()
    _fused_experts(False, *call.layer, workspace, result, *call.block, call.hidden_scale)
    return result


def _smaller(call: Call, workspace: Tensor | None, ids: Tensor, scale: float) -> Tensor:
    """`scale` times the result for other ids, of a call without a shared expert."""
    layer = call.layer
    weights = layer.topk_weights.float()
    if not layer.apply_router_weight_on_input:
        few = call.with_layer(topk_weights=weights * scale, topk_ids=ids.reshape(weights.shape))
        return run_call(few, workspace_for(few, None) if workspace is None else workspace)
    # The weights cannot scale the result. So each slot becomes a token, with its weighted x.
    shape = *layer.hidden.shape[:-1], ids.shape[-1], 1
    slots = call.with_layer(
        hidden=(layer.hidden[..., None, :] * weights.reshape(shape)).half(),
        topk_weights=weights.new_full(shape, scale),
        topk_ids=ids.reshape(shape),
        apply_router_weight_on_input=False,
    )
    # torch orders a sum by the tensor's shape, but one of a few FP16 values is exact in FP64.
    dtype = torch.float64 if call.block.batch_invariant else torch.float16
    return run_call(slots, workspace_for(slots, workspace)).sum(-2, dtype=dtype).half()


def result_term(result: Tensor, call: Call, workspace: Tensor | None = None) -> Term:
    """This rank's `result` as a term of the ranks' sum, for which it need not fit FP16."""
    if result.dtype is not torch.float16:
        return Term(result)
    if call.shared_width is None:
        return term_of(result, call.layer.topk_ids, partial(_smaller, call, workspace))

    def again(ids: Tensor, scale: float) -> Tensor:
        """The last slot is the shared expert's."""
        shared = shared_part(call)
        total = _smaller(routed_part(call), workspace, ids[..., :-1].contiguous(), scale)
        return total + _smaller(
            shared, workspace_for(shared, workspace), ids[..., -1:].contiguous(), scale
        )

    return term_of(result, F.pad(call.layer.topk_ids, (0, 1)), again)
