"""Matches a function against the activations that the fused layer has, on the CPU."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._activations import (
    ACTIVATIONS,
    ActivationLike,
    SiTU,
    SwiGLU,
    SwiGLUStep,
    activation_arguments,
)

Function = Callable[[Tensor], Tensor]
_HUGE = 2.0**16  # past any limit in use, and past FP16's range


def _points() -> Tensor:
    """Close together where activations curve, and then far enough out to meet any clamp."""
    near = torch.linspace(0.125, 12, 20, dtype=torch.float64)
    sizes = torch.cat([near, 2 ** torch.arange(4, 16, dtype=torch.float64)])
    return torch.cat([-sizes, sizes])


def _agree(got: Tensor, want: Tensor, size: Tensor | float = 1.0) -> bool:
    """Loose enough for FP32 arithmetic, and tight enough to tell GELU from its tanh form."""
    if got.shape != want.shape or got.requires_grad:
        return False
    return bool(((got - want).abs() <= 1e-4 * want.abs() + 1e-5 * size).all())


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")


def _bound(value: float) -> float | None:
    """None if no input met it."""
    return _rounded(value) if value < 0.99 * _HUGE else None


def _candidates(function: Callable[[Tensor, Tensor], Tensor]) -> Iterator[ActivationLike]:
    """Of each kind that has parameters, the only one that `function` can be."""
    g, small = 0.5, 2.0**-12
    pairs = [(g, 0), (g, g), (g, _HUGE), (_HUGE, small), (_HUGE, _HUGE)]
    values = function(*torch.tensor(pairs, dtype=torch.float64).T[:, None])[0].tolist()
    at_zero, at_g, at_huge, gate_alone, both = values
    if not all(map(math.isfinite, values)):
        return
    # SwiGLU is linear in u up to the limit, and flat beyond.
    slope = (at_g - at_zero) / g
    if 0 < slope < g and at_huge > at_zero:
        alpha, up_offset = math.log(slope / (g - slope)) / g, at_zero / slope
        yield SwiGLU(_bound((at_huge - at_zero) / slope), _rounded(alpha), _rounded(up_offset))
    # The others are bounded in g, and close to u itself where that is small.
    if gate_alone > 0 and both > 0:
        yield SwiGLUStep(_rounded(gate_alone / small))
        yield SiTU(_rounded(gate_alone / small), _bound(both / gate_alone * small))


def fit_gated(apply_gate: Function, interleaved: bool) -> ActivationLike | None:
    def function(gate: Tensor, up: Tensor) -> Tensor:
        return apply_gate(torch.stack([gate, up], 2 if interleaved else 1).flatten(1))

    points = _points()
    steps = torch.arange(len(points))
    # Every pair of points, placed so that both gate and up change along each row.
    gate, up = points.expand(len(points), -1), points[(steps[:, None] + steps) % len(points)]
    got, size = function(gate, up), up.abs() + 1
    for row in ACTIVATIONS.values():
        if row.gated and _agree(got, row.value(gate, up, *row.parameters), size):
            return row.name
    for candidate in _candidates(function):
        kind, limit, alpha, up_offset = activation_arguments(candidate)
        want = ACTIVATIONS[kind].value(gate, up, limit, alpha, up_offset)
        if _agree(got, want, up.abs().clamp_max(limit) + 1):
            return candidate
    return None


def fit_ungated(act_fn: Function) -> str | None:
    points = _points().view(2, -1)
    got = act_fn(points.clone())
    for row in ACTIVATIONS.values():
        if not row.gated and _agree(got, row.value(points, *row.parameters)):
            return row.name
    return None
