"""The router and the experts for an FP16 `hidden`, whose gradient is the sum of their two shares.

A share may not fit FP16, though the sum does. So these functions take `hidden.float()` as one more
input, which they never read, and give their shares to that. Autograd adds them there, in FP32.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime.arguments import Layer
from .block import hidden_term
from .common import refuse_second_order, wants_gradient
from .layer import Experts, input_gradients, saved_layer
from .routing import Route, RouterGemm


def has_fp16_shares(hidden: Tensor) -> bool:
    fp16 = getattr(hidden, "dtype", None) is torch.float16
    return fp16 and torch.is_grad_enabled() and wants_gradient(hidden)


def _sharing(run: Callable[..., Any], differentiate: Callable[..., Any], place: int) -> Any:
    """From a function's two passes, and the place of `hidden` among its inputs."""

    class Sharing(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            return run(ctx, *inputs[:-1])

        @staticmethod
        def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
            found = differentiate(ctx, *gradients)
            return *found[:place], None, *found[place + 1 :], found[place]

    return Sharing


def _experts_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    refuse_second_order(gradient)
    preactivation, layer = saved_layer(ctx)
    share, *rest = input_gradients(ctx.needs_input_grad[1:], gradient, preactivation, layer)
    if share is not None:
        share = hidden_term(share, gradient, Layer(*layer)).whole()
    return None, share, *rest


SharingExperts = _sharing(Experts.forward, _experts_backward, 1)
SharingRoute = _sharing(Route.forward, Route.backward, 0)
SharingRouterGemm = _sharing(RouterGemm.forward, RouterGemm.backward, 0)
