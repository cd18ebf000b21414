"""Marks a result that has no gradient, so that backward raises instead of passing it by."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.func import debug_unwrap

from .common import wants_gradient
from .function import apply


# An operator, so that torch.compile can trace the backward pass and only running it raises.
@torch.library.custom_op("grouped_moe_gemm::_refuse_backward", mutates_args=())
def _refuse_backward(gradient: Tensor, like: Tensor) -> Tensor:
    raise NotImplementedError(
        "grouped_moe_gemm computes no gradients for this function, nor for any call with out=; "
        "detach its inputs"
    )


_refuse_backward.register_fake(lambda gradient, like: torch.empty_like(like))


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(_refuse_backward(gradient, like) for like in ctx.saved_tensors)


def _marked(result: Tensor, inputs: Sequence[object]) -> Tensor:
    wanted = [x for x in inputs if isinstance(x, Tensor) and wants_gradient(x)]
    return apply(_NoGradient, result, *wanted)


def without_gradient(result: Tensor, *inputs: object) -> Tensor:
    if is_grad_enabled() and wants_gradient(*inputs):
        return _marked(result, inputs)
    return result


def _is_followed(tensor: Tensor) -> bool:
    """Whether a transform, at any level, wants its gradient."""
    inner = debug_unwrap(tensor, recurse=False)
    return inner is not tensor and (tensor.requires_grad or _is_followed(inner))


def mark_written(outputs: Sequence[Tensor], inputs: Sequence[object]) -> None:
    """`without_gradient` in place, for every level of `torch.func`. Forward mode raises at once."""
    for out in outputs:
        if out.is_floating_point() and _is_followed(marked := _marked(out, inputs)):
            out.copy_(marked)
