"""Builds a layer's `w13` or `w2` one expert at a time, so that little but the result is held."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._weights import FORMATS, Int4Weight, QuantizedWeight, Weight, concat_gate_up, operand_of
from .._weights.int4 import GROUP_SIZES
from . import _layout
from ._files import Entry
from ._ranges import converted, dequantized, require_range
from ._stored import Stored

ROLES = {
    "gate_proj": "gate",
    "up_proj": "up",
    "gate_up_proj": "gate_up",
    "down_proj": "down",
    "w1": "gate",
    "w3": "up",
    "w2": "down",
}
PER_EXPERT = re.compile(
    rf"(?P<layer>(?:.*\.)?experts)\.(?P<expert>[0-9]+)"
    rf"\.(?P<projection>{'|'.join(ROLES)})\.(?P<kind>weight|bias)"
)
# One of gate, up and down, or gate and up already joined: a stack, or a matrix for each expert.
Projection = Stored | list[Stored]


def natural(name: str) -> list[str | int]:
    """A key that sorts layer 2 before layer 10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]+)", name))]


def sibling(like: re.Match[str], role: str, expert: int | str) -> str:
    """The name of an expert's projection, in the spelling of a match of `PER_EXPERT`."""
    short = {ROLES[name]: name for name in ROLES if name[0] == like["projection"][0] == "w"}
    return f"{like['layer']}.{expert}.{short.get(role, f'{role}_proj')}"


def siblings(like: re.Match[str], role: str, count: int, kind: str) -> list[str]:
    """The names of every expert's weight or bias."""
    return [f"{sibling(like, role, expert)}.{kind}" for expert in range(count)]


def members(projections: Sequence[Projection]) -> list[Stored]:
    return [one for part in projections for one in (part if isinstance(part, list) else [part])]


def require_one_format(projections: Sequence[Projection]) -> None:
    first, *others = members(projections)
    for other in others:
        if other.described != first.described:
            raise other.data.error(
                f"format must be that of {first.data.key}, {first.described}; got {other.described}"
            )


def stays_packed_if_interleaved(projections: Sequence[Projection]) -> bool:
    """One of FP8's blocks scales adjacent rows, so gate's and up's cannot alternate."""
    return len(projections) == 1 or members(projections)[0].format != "block"


class Quantizer(NamedTuple):
    """`format` is a key of `FORMATS`. `width` divides the K of each of the model's experts."""

    format: str
    width: int

    def _matrix(self, values: Tensor, dtype: torch.dtype) -> QuantizedWeight:
        kind: Any = FORMATS[self.format]
        if kind is not Int4Weight:
            return kind.quantize(values)
        # Other libraries read only one group size for all experts. Scales get the values' type,
        # and are fastest in the model's.
        fitting = (size for size in GROUP_SIZES if self.width % size == 0)
        return Int4Weight.quantize(values.to(dtype), max(fitting, default=min(GROUP_SIZES)))

    def bytes_per_value(self, dtype: torch.dtype) -> float:
        sample = torch.ones(1, 128, 128, device="cpu")
        parts = self._matrix(sample, dtype).raw_arguments
        return sum(part.nbytes for part in parts if part is not None) / sample.numel()

    def __call__(
        self, source: Entry, values: Tensor, halves: bool, dtype: torch.dtype
    ) -> list[Weight]:
        """[1, N, K], for a model of `dtype`. With `halves`, gate and up get their own scales."""
        try:
            parts = [self._matrix(part.contiguous(), dtype) for part in values.chunk(1 + halves, 1)]
        except ValueError as error:
            cause = str(error).partition(": ")[2]
            raise source.error(f"cannot be quantised to {self.format}: {cause}") from None
        for part in parts:
            require_range(source, part, dtype)
        return [*parts]


def stack(expert: Callable[[int], Sequence[Weight]], experts: range, device: torch.device) -> Any:
    """`expert(e)` gives one weight [1, N, K], or gate and up."""
    stacks: list[Any] = []
    for place, index in enumerate(experts):
        parts = expert(index)
        one = concat_gate_up(*parts) if len(parts) == 2 else parts[0]
        if stacks and isinstance(one, Int4Weight):
            # GPTQ's and AWQ's zero points are kept only once an expert has some that matter.
            so_far = one._part(tuple(stacks))
            if one.symmetric != so_far.symmetric:
                one, stacks = one._with_zero_points(), [*so_far._with_zero_points().raw_arguments]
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
    quantize: Quantizer | None = None,
    halves: bool = False,
    interleaved: bool = False,
) -> Weight:
    """`quantize` applies to weights that are stored unquantised; those that stay so become `dtype`.

    With `halves`, the result has gate's rows and then up's. With `interleaved`, they alternate.
    """
    first = members(projections)[0]
    apart = len(projections) == 2
    packed = first.quantized and (not interleaved or stays_packed_if_interleaved(projections))

    def read_packed(sources: list[Stored], parts: list[Any]) -> Sequence[Weight]:
        if interleaved and first.halves:
            parts = [_layout.with_scales_interleaved(parts[0])]
        for source, part in zip(sources, parts, strict=True):
            require_range(source.data, part, dtype)
        if interleaved and apart:
            return [_layout.with_rows_interleaved(concat_gate_up(*parts))]
        return parts

    def read_values(source: Entry, part: Weight) -> Tensor:
        if not isinstance(part, Tensor):
            return dequantized(source, part.to(device), dtype)
        return part.to(device) if quantize else converted(source, part, device, dtype)

    def expert(index: int) -> Sequence[Weight]:
        sources = [part[index] if isinstance(part, list) else part for part in projections]
        if packed:
            return read_packed(sources, [source.matrix(index) for source in sources])
        parts = [read_values(source.data, source.matrix(index)) for source in sources]
        if interleaved and apart:
            parts = [_layout.interleaved(torch.cat(parts, 1))]
        if quantize is None:
            return parts
        return [
            weight
            for source, part in zip(sources, parts, strict=False)
            for weight in quantize(source.data, part, halves and not apart, dtype)
        ]

    weight = stack(expert, experts, device)
    return _layout.with_shared_scales(weight) if packed and interleaved else weight
