"""Low-rank adapters on the experts' weights."""

import math
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

MAX_RANK = 256
_RANK_STEP = 8  # of the raw ops


def _check_pair(suffix: str, a: object, b: object) -> None:
    if a is None and b is None:
        return
    for name, matrices, form in (("a", a, "[E, r, columns]"), ("b", b, "[E, rows, r]")):
        if not isinstance(matrices, Tensor):
            raise ValueError(
                f"{name}{suffix}: must be a tensor {form}, unless both of its pair are None; "
                f"got {type(matrices).__name__}"
            )
        if matrices.dim() != 3:
            raise ValueError(f"{name}{suffix}: shape must be {form}; got {list(matrices.shape)}")
    assert isinstance(a, Tensor) and isinstance(b, Tensor)
    experts, rank, _ = a.shape
    if not 1 <= rank <= MAX_RANK:
        raise ValueError(f"a{suffix}: r must be from 1 to {MAX_RANK}; got {rank}")
    if b.shape[0] != experts or b.shape[2] != rank:
        raise ValueError(
            f"b{suffix}: shape must be [E, rows, r] = [{experts}, rows, {rank}]; "
            f"got {list(b.shape)}"
        )


def _padded(a: Tensor | None, b: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    if a is None or b is None or not (lacking := -a.shape[1] % _RANK_STEP):
        return a, b
    return F.pad(a, (0, 0, 0, lacking)), F.pad(b, (0, lacking))


@dataclass(frozen=True, eq=False)
class LoRA:
    """Makes each expert act as if its weights were w + scale * b @ a, without building that sum.

    The tensors are of the layer's type, or FP32. FP32 ones are rounded to it for the products, and
    get their gradients from the FP32 sums. Either pair may be None, and their ranks may differ.

    Args:
        a13: [E, r, H], for r up to 256.
        b13: [E, 2I, r], with the rows in the order of `w13`'s.
        a2: [E, r, I].
        b2: [E, H, r].
        scale: a number, such as PEFT's `lora_alpha / r`.
    """

    a13: Tensor | None
    b13: Tensor | None
    a2: Tensor | None
    b2: Tensor | None
    scale: float = 1.0

    def __post_init__(self) -> None:
        _check_pair("13", self.a13, self.b13)
        _check_pair("2", self.a2, self.b2)
        if not isinstance(self.scale, int | float) or not -math.inf < self.scale < math.inf:
            raise ValueError(f"scale: must be a finite number; got {self.scale!r}")

    @property
    def raw_arguments(self) -> tuple[Any, ...]:
        """The five arguments from `lora_a13` on. Zeros pad each rank to a multiple of 8."""
        return *_padded(self.a13, self.b13), *_padded(self.a2, self.b2), float(self.scale)
