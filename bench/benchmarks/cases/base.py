"""What all cases share: the check of a result, and what a contender's adapter returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Any]
Forms = dict[str, Call | None]  # a peer's ways to do one job, of which the fastest counts
SAMPLED_ROWS = 128


class WrongResult(Exception):
    pass


@dataclass
class Padded:
    """A call whose result is in a layout of its own. `unpad` is not timed."""

    call: Call
    unpad: Callable[[Tensor], Tensor]

    def __call__(self) -> Tensor:
        return self.call()


def sample(rows: int, most: int = SAMPLED_ROWS) -> Tensor:
    """Evenly spread indices, with the first and the last."""
    count = min(rows, most)
    return torch.arange(count) * (rows - 1) // max(count - 1, 1)


def require(what: str, got: Tensor, want: Tensor, limit: float, by_row: bool = False) -> float:
    """The relative error, which must be below the limit. A row may err three times as much."""
    if got.shape != want.shape:
        raise WrongResult(f"{what} has shape {list(got.shape)}, and not {list(want.shape)}")
    errors, norms = (got.detach().float() - want).norm(dim=-1), want.norm(dim=-1)
    error = float(errors.norm() / norms.norm())
    if not error < limit:
        raise WrongResult(f"{what} has a relative error of {error:.3g}; the limit is {limit:.3g}")
    if by_row and not (worst := float((errors / norms.maximum(norms.mean())).max())) < 3 * limit:
        raise WrongResult(f"a row of {what} has a relative error of {worst:.3g}")
    return error


class Case:
    rows: Tensor  # those of the result that are compared
    expected: Tensor
    flops: int
    bytes: int  # the least that the job reads and writes
    fp8 = False  # whether the FLOPs may run in FP8
    limit = peer_limit = 0.005
    clock = "graph"

    def timed(self, call: Call) -> Call:
        """What is checked and timed, given an adapter's call."""
        return call

    def compared(self, result: Any) -> Tensor:
        """The counterpart of `expected`."""
        if not result.isfinite().all():
            raise WrongResult("the result is not finite")
        return result[self.rows]

    def check(self, result: Any, ours: bool) -> float:
        limit = self.limit if ours else self.peer_limit
        return require("the result", self.compared(result), self.expected, limit, by_row=ours)

    def saved_mib(self, call: Call) -> float | None:
        return None
