"""Brings values within FP16's range, for a GEMM to multiply or for a sum to take."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_EXPONENT = 0x7F800000
# A term that needs more is rounded in steps wider than FP16's range, which would swamp the sum.
_HEADROOM = 2.0**11


def range_factors(values: Tensor, dim: int, limit: float) -> Tensor:
    """The least powers of two, from 1 on, that divide each line along `dim` to below `limit`.

    Values that are not finite do not count, so that they spoil no others.
    """
    if values.numel() == 0:
        return values.sum(dim, keepdim=True) + 1
    ratios = (values.abs().nan_to_num(0.0, 0.0).amax(dim, keepdim=True) * (2 / limit)).clamp_min(1)
    return (ratios.view(torch.int32) & _EXPONENT).view(torch.float32)


class Term(NamedTuple):
    """One term of a sum: rows of `values`, each times its FP32 factor if there are any."""

    values: Tensor
    factors: Tensor | None = None

    def whole(self) -> Tensor:
        return self.values if self.factors is None else self.values * self.factors


def term_of(rows: Tensor, ids: Tensor, again: Callable[[Tensor, float], Tensor]) -> Term:
    """A layer's FP16 `rows` [..., H], where those that are not finite are computed again, smaller.

    `again(ids, scale)` gives `scale` times the rows. It gets empty slots for all other tokens, so
    the host need not know whether any overflowed. A row that is then still not finite stays so.
    """
    norms = torch.linalg.vector_norm(rows, 1, -1, keepdim=True, dtype=torch.float32)
    fits = norms < math.inf
    smaller = again(ids.masked_fill(fits.view(*ids.shape[:-1], 1), -1), 1 / _HEADROOM)
    return Term(rows.where(fits, smaller), torch.full_like(norms, _HEADROOM).masked_fill(fits, 1))
