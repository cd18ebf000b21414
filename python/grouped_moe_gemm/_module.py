"""The MoE layer as an `nn.Module`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ._activations import ACTIVATIONS, ActivationLike, activation_arguments
from ._casting import Conversion, sparing
from ._moe import moe, moe_and_logits
from ._precision import Precision, check_precision
from ._routing import Routing, arguments_of, check_batch_invariant
from ._runtime.arguments import NO_LORA
from ._shared import SharedExpert

_NEUTRAL = {"expert_scale": 1.0, "selection_bias": 0.0, "logit_bias": 0.0}
_WEIGHTS = "router_weight", "w13", "w2", "w13_bias", "w2_bias"
_SHARED = "shared_w13", "shared_w2", "shared_gate"


def _check_routing(routing: Routing, vectors: dict[str, Tensor | None], experts: int) -> None:
    if experts % routing.num_groups:
        raise ValueError(
            f"num_groups: must divide num_experts = {experts}; got {routing.num_groups}"
        )
    if routing.top_k > (eligible := experts // routing.num_groups * routing.top_groups):
        raise ValueError(
            f"top_k: must be at most the {eligible} experts that can win; got {routing.top_k}"
        )
    for name, vector in vectors.items():
        if vector is None:
            continue
        if vector.shape != (experts,):
            raise ValueError(f"{name}: shape must be [E] = [{experts}]; got {list(vector.shape)}")
        if vector.requires_grad and not isinstance(vector, nn.Parameter):
            raise ValueError(
                f"{name}: must be an nn.Parameter to be trained; got a tensor that requires grad"
            )


class MoE(nn.Module):
    """`fused_moe` with its own parameters: `router_weight`, `w13`, `w2`, `w13_bias` and `w2_bias`.

    A `shared_intermediate_size` adds a shared expert, `shared_w13` and `shared_w2`, and with
    `shared_gate` a gate of that name.

    The tensors of `routing` become the module's `expert_scale`, `selection_bias` and `logit_bias`.
    An `nn.Parameter` among them is a parameter, and any other is copied into a buffer. Casting
    the module makes them FP32, so it never rounds them.
    """

    w13_bias: nn.Parameter | None
    w2_bias: nn.Parameter | None
    shared_w13: nn.Parameter | None
    shared_w2: nn.Parameter | None
    shared_gate: nn.Parameter | None
    expert_scale: Tensor | None
    selection_bias: Tensor | None
    logit_bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        routing: Routing,
        *,
        activation: ActivationLike = "silu",
        bias: bool = False,
        shared_intermediate_size: int = 0,
        shared_gate: bool = False,
        batch_invariant: bool = False,
        precision: Precision = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (
            ("hidden_size", hidden_size),
            ("intermediate_size", intermediate_size),
            ("num_experts", num_experts),
        ):
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"{name}: must be a positive integer; got {size!r}")
        if not isinstance(shared := shared_intermediate_size, int) or shared < 0:
            raise ValueError(
                f"shared_intermediate_size: must be 0 or a positive integer; got {shared!r}"
            )
        if shared_gate and not shared:
            raise ValueError("shared_gate: needs a positive shared_intermediate_size; got 0")
        check_batch_invariant(batch_invariant)
        check_precision(precision)
        gated = ACTIVATIONS[activation_arguments(activation)[0]].gated
        _, _, _, scale, expert_scale, _, _, selection_bias, logit_bias = arguments_of(routing)
        vectors = dict(zip(_NEUTRAL, (expert_scale, selection_bias, logit_bias), strict=True))
        _check_routing(routing, vectors, num_experts)
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.num_experts, self.activation = num_experts, activation
        self.shared_intermediate_size, self.batch_invariant = shared, batch_invariant
        self.precision = precision

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        experts, parts = num_experts, 2 if gated else 1
        self.router_weight = parameter(experts, hidden_size)
        self.w13 = parameter(experts, parts * intermediate_size, hidden_size)
        self.w2 = parameter(experts, hidden_size, intermediate_size)
        for name, present, shape in (
            ("w13_bias", bias, (experts, parts * intermediate_size)),
            ("w2_bias", bias, (experts, hidden_size)),
            ("shared_w13", shared, (1, parts * shared, hidden_size)),
            ("shared_w2", shared, (1, hidden_size, shared)),
            ("shared_gate", shared_gate, (hidden_size,)),
        ):
            self.register_parameter(name, parameter(*shape) if present else None)

        self._rule = replace(routing, scale=scale, selection_bias=None, logit_bias=None)
        self._first_values = {
            name: vector.detach().clone()
            for name, vector in vectors.items()
            if vector is not None and not vector.is_meta
        }
        # Not the parameters' device: accelerate's `init_empty_weights` moves those alone to meta.
        target = torch.empty(0, device=device).device
        for name, vector in vectors.items():
            if vector is None:
                self.register_buffer(name, None)
            elif not isinstance(vector, nn.Parameter):
                self.register_buffer(name, torch.empty_like(vector, device=target))
            elif vector.device == target:
                self.register_parameter(name, vector)
            else:
                moved = torch.empty_like(vector, device=target)
                self.register_parameter(name, nn.Parameter(moved, vector.requires_grad))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Weights as in `nn.Linear`, biases zero, and the routing's tensors as they were given."""
        with torch.no_grad():
            for name in ("router_weight", "w13", "w2", *_SHARED):
                if (weight := getattr(self, name)) is not None:
                    bound = weight.shape[-1] ** -0.5
                    weight.uniform_(-bound, bound)
            for bias in (self.w13_bias, self.w2_bias):
                if bias is not None:
                    bias.zero_()
            for name, neutral in _NEUTRAL.items():
                if name in self._first_values:
                    getattr(self, name).copy_(self._first_values[name])
                elif (vector := getattr(self, name)) is not None:
                    vector.fill_(neutral)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A module that version 0.1.0 saved has no shared expert and no precision."""
        if "shared_intermediate_size" not in state:
            state = state | {"shared_intermediate_size": 0, "batch_invariant": False}
            state["_parameters"] = state["_parameters"] | dict.fromkeys(_SHARED)
        super().__setstate__({"precision": None} | state)

    def _block(self) -> tuple[Any, ...]:
        """The fields of a `Block`."""
        try:
            w13, w2, gate = (self._parameters[name] for name in _SHARED)
        except KeyError:
            w13, w2, gate = (getattr(self, name) for name in _SHARED)
        return w13, None, None, w2, None, None, gate, self.batch_invariant, *NO_LORA

    def _apply(self, fn: Conversion, recurse: bool = True) -> "MoE":
        return super()._apply(sparing(fn, (getattr(self, name) for name in _NEUTRAL)), recurse)

    @property
    def routing(self) -> Routing:
        """The rule, with the module's current tensors."""
        rule, scale = self._rule, self.expert_scale
        if scale is None and self.selection_bias is None and self.logit_bias is None:
            return rule
        return Routing(
            rule.top_k, rule.scoring, rule.renormalize, rule.scale if scale is None else scale,
            rule.num_groups, rule.top_groups, self.selection_bias, self.logit_bias,
        )  # fmt: skip

    def forward(
        self, hidden: Tensor, *, return_router_logits: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The layer's result for `hidden` [..., H].

        With `return_router_logits`, also FP32 logits [..., E], before any `logit_bias`. They have a
        gradient, for a balancing loss.
        """
        weights: Any = self._parameters
        vectors = self._buffers
        try:  # nn.Module's own lookups would take as long as a launch
            router_weight, w13, w2 = weights["router_weight"], weights["w13"], weights["w2"]
            w13_bias, w2_bias = weights["w13_bias"], weights["w2_bias"]
            expert_scale, logit_bias = vectors["expert_scale"], vectors["logit_bias"]
            selection_bias = vectors["selection_bias"]
        except KeyError:  # a vector is trained, or a parametrization has replaced a weight
            router_weight, w13, w2, w13_bias, w2_bias = (getattr(self, name) for name in _WEIGHTS)
            expert_scale, selection_bias, logit_bias = (getattr(self, name) for name in _NEUTRAL)
        if hasattr(w13, "placements"):
            from .distributed._dtensor import sharded_moe

            shared = (getattr(self, name) for name in _SHARED)
            return sharded_moe(
                hidden, router_weight, w13, w2, self.routing, return_router_logits,
                activation=self.activation, w13_bias=w13_bias, w2_bias=w2_bias,
                shared=SharedExpert(*shared) if self.shared_intermediate_size else None,
                batch_invariant=self.batch_invariant, precision=self.precision,
            )  # fmt: skip
        activation = activation_arguments(self.activation)
        options = *activation, w13_bias, w2_bias, False, False, None, False
        block = self._block() if self.shared_intermediate_size or self.batch_invariant else ()
        if return_router_logits:
            return moe_and_logits(
                hidden, router_weight, w13, w2, self.routing, options, block, self.precision
            )
        top_k, scoring, renormalize, scale, _, groups, top_groups, _, _ = self._rule._arguments
        rule = (
            top_k, scoring, renormalize, scale if expert_scale is None else 1.0, expert_scale,
            groups, top_groups, selection_bias, logit_bias,
        )  # fmt: skip
        return moe(hidden, router_weight, w13, w2, rule, options, block, None, None, self.precision)

    def extra_repr(self) -> str:
        size, gated = self.shared_intermediate_size, self.shared_gate is not None
        shared = f", shared_intermediate_size={size}, shared_gate={gated}" if size else ""
        return (
            (
                f"hidden_size={self.hidden_size}, intermediate_size={self.intermediate_size}, "
                f"num_experts={self.num_experts}, top_k={self._rule.top_k}, "
                f"activation={self.activation!r}, bias={self.w2_bias is not None}{shared}"
            )
            + ", batch_invariant=True" * self.batch_invariant
            + ", precision='fp8'" * bool(self.precision)
        )
