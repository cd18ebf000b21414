"""What the router and the layer share in meeting autograd and autocast."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .function import refuse_tangents, transforms_active

# Much quicker than asking about a tensor's device, which matters when decoding.
any_autocast = torch._C._is_any_autocast_enabled


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The type that `tensor` is computed in: autocast's if it is on and `tensor` is FP32."""
    device = tensor.device.type
    if tensor.dtype == torch.float32 and device in ("cuda", "cpu"):
        return (
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype
        )
    return tensor.dtype


def autocast(*operands: Any) -> list[Any]:
    return [x.to(autocast_dtype(x)) if isinstance(x, Tensor) else x for x in operands]


def wants_gradient(*inputs: object) -> bool:
    """Always under `torch.func`, where `requires_grad` speaks for the innermost transform alone."""
    for x in inputs:
        # torch.compile cannot look up an attribute of a symbolic number.
        if not isinstance(x, float) and getattr(x, "requires_grad", False):
            return True
    return transforms_active()


def refuse_second_order(gradient: Tensor) -> None:
    """Autograd records a backward pass only so as to differentiate it."""
    refuse_tangents(gradient)
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "create_graph: must be False, since the router and the MoE layer have no double "
            "backward; got True"
        )


def present(gradients: Sequence[Tensor | None]) -> list[Tensor]:
    """For an operator to return, since its results cannot be None."""
    return [gradient for gradient in gradients if gradient is not None]


def in_places(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """The reverse of `present`."""
    rest = list(gradients)
    return [rest.pop(0) if want else None for want in wanted]


def new_gradient(like: Tensor | None, wanted: bool) -> Tensor | None:
    return like.new_empty(like.shape) if wanted and like is not None else None
