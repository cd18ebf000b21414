"""The activations between a layer's two GEMMs. Each is one row of `ACTIVATIONS`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

# As the raw ops take an activation: (kind, limit, alpha, up_offset).
RawActivation = tuple[int, float, float, float]
NO_PARAMETERS = math.inf, 1.0, 0.0  # the only ones that the raw ops allow, except for SwiGLU


def _through_sigmoid_gate(
    gradient: Tensor, gate: Tensor, up: Tensor, z: Tensor, slope: Tensor | float
) -> tuple[Tensor, Tensor]:
    """The gradients of gate * sigmoid(z) * up, where z depends on gate with that slope."""
    s = z.sigmoid()
    return gradient * up * s * (1 + gate * slope * (1 - s)), gradient * gate * s


def _swiglu(gate: Tensor, up: Tensor, limit: float, alpha: float, up_offset: float) -> Tensor:
    g, u = gate.clamp_max(limit), up.clamp(-limit, limit)
    return g * (alpha * g).sigmoid() * (u + up_offset)


def _swiglu_gradients(
    gradient: Tensor, gate: Tensor, up: Tensor, limit: float, alpha: float, up_offset: float
) -> tuple[Tensor, ...]:
    """As in torch, a value that equals the limit still has a gradient."""
    g, u = gate.clamp_max(limit), up.clamp(-limit, limit)
    for_gate, for_up = _through_sigmoid_gate(gradient, g, u + up_offset, alpha * g, alpha)
    return for_gate.masked_fill(gate > limit, 0), for_up.masked_fill(up.abs() > limit, 0)


def _geglu(gate: Tensor, up: Tensor, *_: float) -> Tensor:
    return F.gelu(gate, approximate="tanh") * up


def _geglu_gradients(gradient: Tensor, gate: Tensor, up: Tensor, *_: float) -> tuple[Tensor, ...]:
    factor = 2 * math.sqrt(2 / math.pi)
    z, slope = factor * (gate + 0.044715 * gate**3), factor * (1 + 3 * 0.044715 * gate**2)
    return _through_sigmoid_gate(gradient, gate, up, z, slope)


def _relu2(up: Tensor, *_: float) -> Tensor:
    return up.relu().square()


def _relu2_gradients(gradient: Tensor, up: Tensor, *_: float) -> tuple[Tensor, ...]:
    return (gradient * 2 * up.relu(),)


class Activation(NamedTuple):
    """Its inputs are gate and up if it is `gated`, and else up alone."""

    name: str
    gated: bool
    value: Callable[..., Tensor]
    """Takes the inputs, and then limit, alpha and up_offset."""
    gradients: Callable[..., tuple[Tensor, ...]]
    """Takes the value's gradient, and then the same. Gives a gradient for each input."""


_SWIGLU = 0
ACTIVATIONS = {  # by the raw ops' number
    _SWIGLU: Activation("silu", True, _swiglu, _swiglu_gradients),
    1: Activation("gelu_tanh", True, _geglu, _geglu_gradients),
    2: Activation("relu2", False, _relu2, _relu2_gradients),
}
RAW_BY_NAME = {row.name: (kind, *NO_PARAMETERS) for kind, row in ACTIVATIONS.items()}


@dataclass(frozen=True)
class SwiGLU:
    """g * sigmoid(alpha * g) * (u + up_offset), after clamping to g <= limit and |u| <= limit."""

    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0
    _activation: RawActivation = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.limit is not None and not (isinstance(self.limit, Real) and self.limit > 0):
            raise ValueError(f"limit: must be a positive number or None; got {self.limit!r}")
        for name in ("alpha", "up_offset"):
            value = getattr(self, name)
            if not (isinstance(value, Real) and -math.inf < float(value) < math.inf):
                raise ValueError(f"{name}: must be a finite number; got {value!r}")
        limit = math.inf if self.limit is None else float(self.limit)
        object.__setattr__(
            self, "_activation", (_SWIGLU, limit, float(self.alpha), float(self.up_offset))
        )


SwiGLU.__module__ = "grouped_moe_gemm._moe"  # the path by which saved files name it


def activation_arguments(activation: str | SwiGLU) -> RawActivation:
    try:
        return RAW_BY_NAME[activation] if isinstance(activation, str) else activation._activation
    except (KeyError, AttributeError):
        raise ValueError(
            f"activation: must be one of {tuple(RAW_BY_NAME)} or a SwiGLU; got {activation!r}"
        ) from None


def describe_activation(kind: int, *parameters: float) -> str:
    return f"SwiGLU{parameters}" if kind == _SWIGLU else ACTIVATIONS[kind].name
