"""Matches a function against the activations that the fused layer has, on the CPU."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._activations import ACTIVATIONS, SwiGLU, activation_arguments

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


def _fitted_swiglu(function: Callable[[Tensor, Tensor], Tensor]) -> SwiGLU | None:
    """The only one that `function` can be: it is linear in u up to the limit, and flat beyond."""
    g = 0.5
    up = torch.tensor([[0, g, _HUGE]], dtype=torch.float64)
    at_zero, at_g, at_huge = function(torch.full_like(up, g), up)[0].tolist()
    slope = (at_g - at_zero) / g
    if not 0 < slope < g:
        return None
    found = (at_huge - at_zero) / slope, math.log(slope / (g - slope)) / g, at_zero / slope
    limit, alpha, up_offset = (float(f"{value:.5g}") for value in found)
    return SwiGLU(limit if limit < 0.99 * _HUGE else None, alpha, up_offset)


def fit_gated(apply_gate: Function, interleaved: bool) -> str | SwiGLU | None:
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
    swiglu = _fitted_swiglu(function)
    if swiglu is None:
        return None
    kind, limit, alpha, up_offset = activation_arguments(swiglu)
    want = ACTIVATIONS[kind].value(gate, up, limit, alpha, up_offset)
    return swiglu if _agree(got, want, up.abs().clamp_max(limit) + 1) else None


def fit_ungated(act_fn: Function) -> str | None:
    points = _points().view(2, -1)
    got = act_fn(points.clone())
    for row in ACTIVATIONS.values():
        if not row.gated and _agree(got, row.value(points, *row.parameters)):
            return row.name
    return None
