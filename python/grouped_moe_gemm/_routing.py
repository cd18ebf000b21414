"""The router's GEMM, and the choice of experts."""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from . import ops
from ._autograd.common import any_autocast, autocast, wants_gradient
from ._autograd.function import apply, detached
from ._autograd.routing import Route, RouterGemm, Select, new_choice, new_logits
from ._runtime.arguments import EXPERT_SCALE
from ._runtime.library import any_layout, require_tensor
from ._runtime.limits import is_large, require_choice, require_rows, require_size

_SCORINGS = ("softmax", "sigmoid", "sqrt_softplus")
_router_gemm = any_layout(ops.dsv3_router_gemm_out)
_select = any_layout(ops.select_experts_out)
_route = any_layout(ops.route_out)


@dataclass(frozen=True, eq=False)
class Routing:
    """How a token's experts and their weights follow from its logits.

    1. Scores are `scoring` of logits + `logit_bias`, in FP32.
    2. Choice values are scores + `selection_bias`.
    3. Consecutive experts form `num_groups` groups, each worth the sum of its two largest choice
       values, or without a selection bias its largest. Only the best `top_groups` stay.
    4. The `top_k` largest choice values win, best first, with ties to the lower id.
    5. Weights are the winners' scores, divided by their sum if `renormalize`, times `scale`.

    `scoring` is "softmax", "sigmoid" or "sqrt_softplus". The biases are tensors [E], and `scale`
    is a number or such a tensor.
    """

    top_k: int
    scoring: str = "softmax"
    renormalize: bool = True
    scale: float | Tensor = 1.0
    num_groups: int = 1
    top_groups: int = 1
    selection_bias: Tensor | None = None
    logit_bias: Tensor | None = None
    _arguments: tuple[Any, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("top_k", "num_groups", "top_groups"):
            if not isinstance(value := getattr(self, name), int) or value < 1:
                raise ValueError(f"{name}: must be a positive integer; got {value!r}")
        if self.top_groups > self.num_groups:
            raise ValueError(
                f"top_groups: must be at most num_groups = {self.num_groups}; got {self.top_groups}"
            )
        if self.scoring not in _SCORINGS:
            raise ValueError(f"scoring: must be one of {_SCORINGS}; got {self.scoring!r}")
        for name in ("selection_bias", "logit_bias"):
            if not isinstance(value := getattr(self, name), Tensor | None):
                raise ValueError(f"{name}: must be a tensor [E] or None; got {value!r}")
        scales: tuple[float, Tensor | None]
        if isinstance(self.scale, Tensor):
            scales = 1.0, self.scale
        elif isinstance(self.scale, Real) and -math.inf < self.scale < math.inf:
            scales = float(self.scale), None
        else:
            raise ValueError(f"scale: must be a finite number or a tensor [E]; got {self.scale!r}")
        arguments = (
            self.top_k, _SCORINGS.index(self.scoring), bool(self.renormalize), *scales,
            self.num_groups, self.top_groups, self.selection_bias, self.logit_bias,
        )  # fmt: skip
        object.__setattr__(self, "_arguments", arguments)

    @property
    def raw_arguments(self) -> tuple[Any, ...]:
        """The nine arguments, from `top_k` to `logit_bias`, as the raw ops take them."""
        return self._arguments


def arguments_of(routing: Routing) -> tuple[Any, ...]:
    if not isinstance(routing, Routing):
        raise ValueError(f"routing: must be a Routing; got {routing!r}")
    return routing._arguments


def check_batch_invariant(value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"batch_invariant: must be True or False; got {value!r}")


def dsv3_router_gemm(
    hidden_states: Tensor,
    router_weights: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`hidden_states` [..., H], in BF16 or FP16, times `router_weights` [E, H] transposed.

    The weights have the input's type or are FP32, and are never rounded. The result [..., E] has
    the input's type, or FP32 if `out_dtype` or `out` says so. With `batch_invariant`, a token's
    bits depend on no other token.
    """
    if batch_invariant is not False:
        check_batch_invariant(batch_invariant)
    if out is not None:
        if out_dtype is not None and out_dtype != out.dtype:
            raise ValueError(f"out: dtype must be out_dtype, {out_dtype}; got {out.dtype}")
        _router_gemm(True, hidden_states, router_weights, out, batch_invariant)
        return out
    require_tensor("hidden_states", hidden_states)
    require_tensor("router_weights", router_weights)
    if is_large(hidden_states.numel() + router_weights.numel()):
        require_rows("hidden_states", hidden_states, "H")
        require_size("router_weights", "E", sum(router_weights.shape[:1]))
    if any_autocast():
        (hidden_states,) = autocast(hidden_states)
    if out_dtype not in (None, torch.float32, hidden_states.dtype):
        raise ValueError(
            f"out_dtype: must be {hidden_states.dtype} or torch.float32; got {out_dtype}"
        )
    if is_grad_enabled() and wants_gradient(hidden_states, router_weights):
        dtype = out_dtype or hidden_states.dtype
        return apply(RouterGemm, hidden_states, router_weights, dtype, batch_invariant)
    out = new_logits(hidden_states, router_weights, out_dtype)
    _router_gemm(False, hidden_states, router_weights, out, batch_invariant)
    return out


def select_experts(
    logits: Tensor, routing: Routing, *, out: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """From logits [..., E] to (weights FP32 [..., k], ids int32 [..., k]).

    A token's ids are always distinct and in range, even where its logits are NaN.
    """
    rule = routing._arguments if isinstance(routing, Routing) else arguments_of(routing)
    if out is None:
        require_tensor("logits", logits)
        if is_large(logits.numel() * routing.top_k):
            require_choice("logits", sum(logits.shape[-1:]), routing.top_k)
            require_rows("logits", logits, "E")
        if is_grad_enabled() and wants_gradient(logits, rule[EXPERT_SCALE], routing.logit_bias):
            return apply(Select, logits, *rule)
    weights, ids = new_choice(logits, routing.top_k) if out is None else out
    _select(out is not None, logits, *rule, weights, ids)
    return weights, ids


def route(
    hidden: Tensor,
    router_weight: Tensor,
    routing: Routing,
    *,
    batch_invariant: bool = False,
    out: tuple[Tensor, Tensor] | None = None,
    logits_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`dsv3_router_gemm` and then `select_experts`, with FP32 logits between them.

    `logits_out`, FP32 [..., E], receives those logits, outside autograd.
    """
    rule = routing._arguments if isinstance(routing, Routing) else arguments_of(routing)
    if batch_invariant is not False:
        check_batch_invariant(batch_invariant)
    given = out is not None or logits_out is not None
    if out is None or logits_out is None:
        require_tensor("hidden", hidden)
        require_tensor("router_weight", router_weight)
        if is_large(hidden.numel() * routing.top_k + router_weight.numel()):
            require_rows("hidden", hidden, "H")
            require_choice("router_weight", sum(router_weight.shape[:1]), routing.top_k)
        if out is None:
            if any_autocast():
                (hidden,) = autocast(hidden)
            if is_grad_enabled() and wants_gradient(
                hidden, router_weight, rule[EXPERT_SCALE], routing.logit_bias
            ):
                if given:  # an operator with a gradient cannot write there, so it routes twice
                    inputs = detached(hidden, router_weight, *rule)
                    _route(
                        True,
                        *inputs,
                        logits_out,
                        *new_choice(hidden, routing.top_k),
                        batch_invariant,
                    )
                return apply(Route, hidden, router_weight, *rule, batch_invariant)
            out = new_choice(hidden, routing.top_k)
        if logits_out is None:
            logits_out = new_logits(hidden, router_weight, torch.float32)
    weights, ids = out
    _route(given, hidden, router_weight, *rule, logits_out, weights, ids, batch_invariant)
    return weights, ids
