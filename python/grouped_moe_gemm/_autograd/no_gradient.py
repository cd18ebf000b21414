"""Marks a result that has no gradient, so that backward raises instead of passing it by."""

from typing import Any

import torch
from torch import Tensor

from .._library import NAMESPACE

_PLAIN = frozenset((type(None), int, float, bool))


# An operator, so that torch.compile can trace the backward pass and only running it raises.
@torch.library.custom_op(f"{NAMESPACE}::_refuse_backward", mutates_args=())
def _refuse_backward(gradient: Tensor, like: Tensor) -> Tensor:
    raise NotImplementedError(
        "grouped_moe_gemm computes no gradients for this function; detach its inputs"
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


def without_gradient(result: Tensor, *inputs: object) -> Tensor:
    if not torch.is_grad_enabled():
        return result
    # The first test is there for speed: isinstance is slow to say no for Tensor.
    wanted = [
        x for x in inputs if type(x) not in _PLAIN and isinstance(x, Tensor) and x.requires_grad
    ]
    return _NoGradient.apply(result, *wanted) if wanted else result
