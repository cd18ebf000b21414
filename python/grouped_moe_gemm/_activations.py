"""The activations between a layer's two GEMMs. Each is one row of `ACTIVATIONS`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# As the raw ops take an activation: (kind, limit, alpha, up_offset).
RawActivation = tuple[int, float, float, float]
NO_PARAMETERS = math.inf, 1.0, 0.0  # for the kinds that take none


# A function's value, and what works out its slope.
_Tangent = tuple[Tensor, Callable[[], Tensor]]
_Tangents = tuple[_Tangent, ...]  # for each of the activation's inputs


def _clamped(up: Tensor, limit: float, offset: float = 0.0) -> _Tangent:
    """As in torch, a value that equals the limit still has a gradient."""
    return up.clamp(-limit, limit) + offset, lambda: (up.abs() <= limit).to(up.dtype)


def _linear(x: Tensor) -> _Tangent:
    return x, lambda: torch.ones_like(x)


def _swiglu(gate: Tensor, up: Tensor, limit: float, alpha: float, up_offset: float) -> _Tangents:
    g = gate.clamp_max(limit)
    s = (alpha * g).sigmoid()
    return (
        (g * s, lambda: (s * (1 + g * alpha * (1 - s))).masked_fill(gate > limit, 0)),
        _clamped(up, limit, up_offset),
    )


def _silu(x: Tensor) -> _Tangent:
    s = x.sigmoid()
    return x * s, lambda: s * (1 + x * (1 - s))


def _gelu_tanh(x: Tensor) -> _Tangent:
    def slope() -> Tensor:
        factor = 2 * math.sqrt(2 / math.pi)
        s, inner = (factor * (x + 0.044715 * x**3)).sigmoid(), factor * (1 + 3 * 0.044715 * x**2)
        return s * (1 + x * inner * (1 - s))

    return F.gelu(x, approximate="tanh"), slope


def _gelu(x: Tensor) -> _Tangent:
    share = torch.special.ndtr(x)
    return x * share, lambda: share + x * (-x * x / 2).exp() / math.sqrt(2 * math.pi)


def _softened(x: Tensor, bound: float) -> _Tangent:
    """An infinity gives NaN, so that it stays visible."""
    t = (x / bound).tanh()
    return bound * t + 0 * x, lambda: 1 - t * t


def _situ(gate: Tensor, up: Tensor, limit: float, alpha: float, _: float) -> _Tangents:
    (soft, slope), s = _softened(gate, alpha), gate.sigmoid()
    linear = _linear(up) if limit == math.inf else _softened(up, limit)
    return (soft * s, lambda: s * (slope() + soft * (1 - s))), linear


def _swiglu_step(gate: Tensor, up: Tensor, limit: float, *_: float) -> _Tangents:
    value, slope = _silu(gate)
    capped = value.clamp_max(limit), lambda: slope().masked_fill(value > limit, 0)
    return capped, _clamped(up, limit)


def _relu2(x: Tensor) -> _Tangent:
    return x.relu().square(), lambda: 2 * x.relu()


class Activation(NamedTuple):
    """A product of functions of gate and of up if it is `gated`, and else a function of up."""

    name: str
    gated: bool
    tangents: Callable[..., _Tangents]
    """Takes the inputs, and then limit, alpha and up_offset."""
    parameters: tuple[float, float, float] = NO_PARAMETERS
    """Those that its name stands for."""

    def value(self, *arguments: Any) -> Tensor:
        (first, _), *rest = self.tangents(*arguments)
        return first * rest[0][0] if rest else first

    def gradients(self, gradient: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        """For each input."""
        (gate, by_gate), *rest = self.tangents(*arguments)
        if not rest:
            return (gradient * by_gate(),)
        up, by_up = rest[0]
        return gradient * up * by_gate(), gradient * gate * by_up()


def _times_up(name: str, function: Callable[[Tensor], _Tangent]) -> Activation:
    return Activation(name, True, lambda gate, up, *_: (function(gate), _linear(up)))


def _ungated(name: str, function: Callable[[Tensor], _Tangent]) -> Activation:
    return Activation(name, False, lambda up, *_: (function(up),))


_SWIGLU, _SITU, _SWIGLU_STEP = 0, 4, 5
ACTIVATIONS = {  # by the raw ops' number
    _SWIGLU: Activation("silu", True, _swiglu),
    1: _times_up("gelu_tanh", _gelu_tanh),
    2: _ungated("relu2", _relu2),
    3: _times_up("gelu", _gelu),
    _SITU: Activation("situ", True, _situ),
    _SWIGLU_STEP: Activation("swiglustep", True, _swiglu_step, (7.0, 1.0, 0.0)),
    6: _ungated("silu_no_mul", _silu),
    7: _ungated("gelu_no_mul", _gelu),
    8: _ungated("gelu_tanh_no_mul", _gelu_tanh),
}
RAW_BY_NAME = {row.name: (kind, *row.parameters) for kind, row in ACTIVATIONS.items()}


def _positive(name: str, value: float | None, optional: bool) -> float:
    """None stands for infinity."""
    if value is None and optional:
        return math.inf
    if not (isinstance(value, Real) and value > 0 and (optional or value < math.inf)):
        need = "a positive number or None" if optional else "a positive, finite number"
        raise ValueError(f"{name}: must be {need}; got {value!r}")
    return float(value)


@dataclass(frozen=True)
class SwiGLU:
    """g * sigmoid(alpha * g) * (u + up_offset), after clamping to g <= limit and |u| <= limit."""

    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0
    _activation: RawActivation = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        limit = _positive("limit", self.limit, True)
        for name in ("alpha", "up_offset"):
            value = getattr(self, name)
            if not (isinstance(value, Real) and -math.inf < float(value) < math.inf):
                raise ValueError(f"{name}: must be a finite number; got {value!r}")
        object.__setattr__(
            self, "_activation", (_SWIGLU, limit, float(self.alpha), float(self.up_offset))
        )


SwiGLU.__module__ = "grouped_moe_gemm._moe"  # the path by which saved files name it


@dataclass(frozen=True)
class SiTU:
    """beta * tanh(g / beta) * sigmoid(g) * u. With `linear_beta`, u is softened alike."""

    beta: float = 1.0
    linear_beta: float | None = None
    _activation: RawActivation = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        beta = _positive("beta", self.beta, False)
        raw = _SITU, _positive("linear_beta", self.linear_beta, True), beta, 0.0
        object.__setattr__(self, "_activation", raw)


@dataclass(frozen=True)
class SwiGLUStep:
    """min(silu(g), limit) * clamp(u, -limit, limit)."""

    limit: float = 7.0
    _activation: RawActivation = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        raw = _SWIGLU_STEP, _positive("limit", self.limit, False), 1.0, 0.0
        object.__setattr__(self, "_activation", raw)


ActivationLike = str | SwiGLU | SiTU | SwiGLUStep


def activation_arguments(activation: ActivationLike) -> RawActivation:
    try:
        return RAW_BY_NAME[activation] if isinstance(activation, str) else activation._activation
    except (KeyError, AttributeError):
        raise ValueError(
            f"activation: must be one of {tuple(RAW_BY_NAME)} or a SwiGLU, SiTU or SwiGLUStep; "
            f"got {activation!r}"
        ) from None


def describe_activation(kind: int, limit: float, alpha: float, up_offset: float) -> str:
    classes = {
        _SWIGLU: f"SwiGLU{limit, alpha, up_offset}",
        _SITU: f"SiTU{alpha, limit}",
        _SWIGLU_STEP: f"SwiGLUStep({limit})",
    }
    return classes.get(kind, ACTIVATIONS[kind].name)
