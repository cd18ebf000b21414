"""Comparisons with float64 references, on the CPU. A failure gives the error and its limit."""

import torch
from torch import Tensor


def _assert_within(name: str, what: str, errors: Tensor, allowed: Tensor) -> None:
    wrong = ~(errors <= allowed)
    if wrong.any():
        examples = "; ".join(
            f"{at} errs by {float(errors[tuple(at)]):.3g}, limit {float(allowed[tuple(at)]):.3g}"
            for at in wrong.nonzero()[:4].tolist()
        )
        raise AssertionError(f"{name}: {int(wrong.sum())} of {wrong.numel()} {what}: {examples}")


def _assert_shape(name: str, got: Tensor, want: Tensor) -> None:
    assert got.shape == want.shape, f"{name}: shape {list(got.shape)}, not {list(want.shape)}"


def assert_elements(name: str, got: Tensor, want: Tensor, slack: Tensor) -> None:
    """Each element is within one rounding and its `slack`. NaN is right where `want` has it."""
    _assert_shape(name, got, want)
    limits, want = torch.finfo(got.dtype), want.detach()
    both_nan = got.isnan() & want.isnan()
    errors = (got.double() - want).abs().masked_fill(both_nan, 0)
    allowed = limits.eps / 2 * (want.abs() + limits.tiny) + slack
    _assert_within(name, "elements", errors, allowed.masked_fill(both_nan, 0))


def assert_rows(
    name: str,
    got: Tensor,
    want: Tensor,
    limit: float,
    floor: float,
    spoilt: Tensor | None = None,
    terms: Tensor | None = None,
) -> None:
    """Each row errs by at most `limit` of its own norm plus that of its matrix's typical row.

    A small result may cancel as a whole, so a typical norm is at least `floor`, which follows from
    the inputs' scale. `spoilt` marks the indices of the first axis that may hold anything.
    Where a row is a few long sums, the norm of their `terms` stands in for its own if it is larger.
    """
    _assert_shape(name, got, want)
    if got.numel() == 0:
        return
    want = want.detach()
    difference = got.double() - want
    if spoilt is not None:
        difference[spoilt] = 0
    errors, norms = (torch.atleast_2d(t).norm(dim=-1) for t in (difference, want))
    typical = norms.square().mean(-1, keepdim=True).sqrt().clamp_min(floor)
    own = norms if terms is None else norms.maximum(terms)
    _assert_within(name, "rows", errors, limit * (own + typical))
    _assert_within(name, "wholes", errors.norm()[None], limit * (norms.norm()[None] + 2 * floor))


def assert_zero(name: str, got: Tensor, where: Tensor) -> None:
    wrong = (got != 0)[where]
    assert not wrong.any(), f"{name}: {int(wrong.sum())} elements that must be zero are not"


def assert_bits(name: str, got: Tensor, want: Tensor) -> None:
    _assert_shape(name, got, want)
    assert got.dtype == want.dtype, f"{name}: dtype {got.dtype}, not {want.dtype}"
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[got.element_size()]
    errors = (got.view(bits).double() - want.view(bits).double()).abs()
    _assert_within(name, "bit patterns", errors, torch.zeros_like(errors))
