"""Builds a layer's `w13` or `w2` one expert at a time, so that little but the result is held."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._weights import Fp8Weight, Nvfp4Weight, Weight, concat_gate_up, operand_of
from ._stored import Stored

QUANTIZERS: dict[str, Callable[[Tensor], Weight]] = {
    "nvfp4": Nvfp4Weight.quantize,
    "fp8": Fp8Weight.quantize,
}
ROLES = {
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
    "w1": "gate",
    "w3": "up",
    "w2": "down",
}
PER_EXPERT = re.compile(
    rf"(?P<layer>(?:.*\.)?experts)\.(?P<expert>\d+)\.(?P<projection>{'|'.join(ROLES)})\.weight"
)
# One of gate, up and down, or gate and up already joined: a stack, or a matrix for each expert.
Projection = Stored | list[Stored]


def sibling(layer: str, like: str, expert: int, role: str) -> str:
    """The name of an expert's matrix, in the spelling of the projection `like`."""
    names = (name for name in ROLES if ROLES[name] == role and name[0] == "w")
    return f"{layer}.{expert}.{next(names) if like[0] == 'w' else f'{role}_proj'}.weight"


def members(projections: Sequence[Projection]) -> list[Stored]:
    return [one for part in projections for one in (part if isinstance(part, list) else [part])]


def require_one_format(projections: Sequence[Projection]) -> None:
    first, *others = members(projections)
    for other in others:
        if other.format != first.format:
            raise other.data.error(
                f"format must be that of {first.data.key}, {first.format}; got {other.format}"
            )


def quantized(parts: Sequence[Tensor], format: str, halves: bool) -> list[Weight]:
    """With `halves`, gate and up get their own scales, whether or not they came joined."""
    if halves and len(parts) == 1:
        parts = parts[0].chunk(2, 1)
    return [QUANTIZERS[format](part.contiguous()) for part in parts]


def stack(expert: Callable[[int], Sequence[Weight]], experts: range, device: torch.device) -> Any:
    """`expert(e)` gives one weight [1, N, K], or gate and up."""
    stacks: list[Any] = []
    for place, index in enumerate(experts):
        parts = expert(index)
        one = concat_gate_up(*parts) if len(parts) == 2 else parts[0]
        raw = operand_of("weight", one)
        stacks = stacks or [
            None if part is None else part.new_empty((len(experts), *part.shape[1:]), device=device)
            for part in raw
        ]
        for whole, part in zip(stacks, raw, strict=True):
            if part is not None:
                whole[place].copy_(part[0])
    return stacks[0] if isinstance(one, Tensor) else one._part(tuple(stacks))


def read_stack(
    projections: Sequence[Projection],
    experts: range,
    device: torch.device,
    dtype: torch.dtype,
    quantize: str | None = None,
    halves: bool = False,
) -> Weight:
    """`dtype` and `quantize` apply to weights that are stored unquantised."""

    def expert(index: int) -> Sequence[Weight]:
        sources = [part[index] if isinstance(part, list) else part for part in projections]
        parts: list[Any] = [source.matrix(index) for source in sources]
        if sources[0].quantized:
            return parts
        if quantize is None:
            return [part.to(dtype) for part in parts]
        try:
            return quantized([part.to(device) for part in parts], quantize, halves)
        except ValueError as error:
            finite = [bool(part.isfinite().all()) for part in parts]
            culprit = sources[finite.index(False) if False in finite else 0]
            cause = str(error).partition(": ")[2]
            raise culprit.data.error(f"cannot be quantised to {quantize}: {cause}") from None

    return stack(expert, experts, device)
