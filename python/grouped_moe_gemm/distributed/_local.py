"""One rank's call of the layer, which is checked in full before any rank sends a token."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from .._autograd import any_autocast, autocast
from .._layer_gradients import _is_too_small, _sizes
from .._library import _operator, refused_layout, require_tensor
from .._moe import SwiGLU, _check_interleavable, _fused_experts, activation_arguments
from .._weights import Weight, operand_of

# The checks read no values and suit any device, but are registered for the CPU alone.
_check = partial(
    _operator("_check_fused_experts_out").redispatch, torch.DispatchKeySet(torch.DispatchKey.CPU)
)

DIFFERENTIABLE = "hidden", "w13", "w2", "topk_weights", "w13_bias", "w2_bias"  # the raw op's order


class Layer(NamedTuple):
    """The raw ops' arguments, less their buffers."""

    hidden: Tensor
    w13: Tensor
    w13_scale: Tensor | None
    w13_row_scale: Tensor | None
    w2: Tensor
    w2_scale: Tensor | None
    w2_row_scale: Tensor | None
    topk_weights: Tensor
    topk_ids: Tensor
    activation: int
    limit: float
    alpha: float
    up_offset: float
    w13_bias: Tensor | None
    w2_bias: Tensor | None
    interleaved: bool
    apply_router_weight_on_input: bool
    expert_map: Tensor | None
    quantize_activations: bool | None

    def workspace(self, offered: Tensor | None) -> Tensor:
        """`offered`, or new memory if it is absent or too small."""
        size = ops.moe_workspace_bytes(*_sizes(self)[:4], 0)
        if offered is None or _is_too_small(offered, size, self.hidden.device):
            return self.hidden.new_empty(size, dtype=torch.uint8)
        return offered

    def check(self, workspace: Tensor, out: Tensor) -> None:
        try:
            _check(*self, workspace, out)
        except ValueError as error:
            if refused_layout(error) is None:
                raise
        if out.numel() and 0 in out.squeeze().stride():
            raise ValueError(
                f"out: elements must not share memory; got strides {list(out.stride())}"
            )

    def plain_if_empty(self) -> "Layer":
        """A rank that holds no weights needs the kernels of no quantised format."""
        if self.w13.numel() or self.w2.numel():
            return self
        _, _, width, intermediate, rows, experts = _sizes(self)
        shapes = {"w13": (experts, rows, width), "w2": (experts, width, intermediate)}
        changes: dict[str, Any] = {"quantize_activations": None}
        for name, shape in shapes.items():
            if getattr(self, name).dtype != self.hidden.dtype:
                changes |= {f"{name}_scale": None, f"{name}_row_scale": None}
                changes[name] = self.hidden.new_empty(shape)
        return self._replace(**changes)

    def run(self, workspace: Tensor) -> Tensor:
        result = self.hidden.new_empty(self.hidden.shape)
        _fused_experts(*self, workspace, result)
        return result


def layer_of(
    hidden: Tensor,
    w13: Weight,
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str | SwiGLU = "silu",
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    interleaved: bool = False,
    apply_router_weight_on_input: bool = False,
    expert_map: Tensor | None = None,
    quantize_activations: bool | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    **unknown: Any,
) -> Layer:
    """From `fused_experts`'s arguments, after autocast."""
    if unknown:
        raise TypeError(f"options: must be those of fused_experts; got {', '.join(unknown)}")
    require_tensor("hidden", hidden)
    require_tensor("topk_weights", topk_weights)
    require_tensor("topk_ids", topk_ids)
    names = "w13_bias", "w2_bias", "expert_map", "out", "workspace"
    for name, value in zip(names, (w13_bias, w2_bias, expert_map, out, workspace), strict=True):
        if value is not None:
            require_tensor(name, value)
    if out is None and any_autocast():
        hidden, w13, w2 = autocast(hidden, w13, w2)
    if interleaved:
        _check_interleavable(w13)
    return Layer._make((
        hidden, *operand_of("w13", w13), *operand_of("w2", w2), topk_weights, topk_ids,
        *activation_arguments(activation), w13_bias, w2_bias, interleaved,
        apply_router_weight_on_input, expert_map, quantize_activations,
    ))  # fmt: skip
