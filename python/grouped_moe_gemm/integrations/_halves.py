"""A shared expert's w13, from the separate parameters of its gate and up projections.

They lie side by side in memory, so that inference reads them as one matrix, with no copy.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._autograd.function import refuse_tangents, transforms_active
from .._layer_checks import new_result
from .._linear_experts.stacked import _stack
from .._moe import _fused_moe
from .._runtime.arguments import Block, Rule
from .._runtime.library import declarations, dispatch_modes, opaque_op

_NAMES = [argument.name for argument in ops.fused_moe_out._schema.arguments]
_LAYER = _NAMES[: _NAMES.index("workspace")]
_TOP_K = _LAYER.index(Rule._fields[0])


def joined(gate: Tensor, up: Tensor) -> Tensor:
    """[1, 2S, H]. It is a copy if they lie apart, and for autograd or a tracer to follow."""
    if (
        torch.is_grad_enabled()
        or torch.compiler.is_compiling()
        or transforms_active()
        or dispatch_modes()
        or torch.jit.is_tracing()
        or gate.is_meta
    ):
        return torch.cat([gate, up])[None]
    refuse_tangents(gate, up)
    return _stack((gate, up), 1)


def _moe(gate: Tensor, up: Tensor, down: Tensor, shared_gate: Tensor | None, *layer: Any) -> Tensor:
    hidden, router_weight, w13, *_ = layer
    *tokens, width = hidden.shape
    size = ops.moe_workspace_bytes(
        math.prod(tokens),
        layer[_TOP_K],
        width,
        w13.shape[1] // 2,
        len(router_weight),
        2 * len(gate),
    )
    block = Block(_stack((gate, up), 1), shared_w2=down, shared_gate=shared_gate)
    out = new_result(hidden)
    _fused_moe(False, *layer, hidden.new_empty(size, dtype=torch.uint8), out, *block)
    return out


# `fused_moe` without gradients, for torch.compile, which knows addresses only inside an operator.
moe_with_halves = opaque_op(
    "_moe_with_halves(Tensor gate, Tensor up, Tensor down, Tensor? shared_gate, "
    f"{declarations(ops.fused_moe_out, _LAYER)}) -> Tensor",
    _moe,
    lambda gate, up, down, shared_gate, hidden, *_: new_result(hidden),
)
