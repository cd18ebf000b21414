"""Tells which way round a stack lies, and interleaves the rows of gate and up."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._weights import QuantizedWeight
from ._stored import Stored


class Stack(NamedTuple):
    """A stack of all the experts, and the [E, N, K] that it must stand for."""

    stored: Stored
    shape: tuple[int, ...]

    def ways(self) -> set[bool]:
        """The values of `transposed` under which it has its shape."""
        turned = (self.stored.turned(transposed) for transposed in (False, True))
        return {one.transposed for one in turned if one.shape == self.shape}


def oriented(stack: Stack, partner: Stack | None, usual: bool | None) -> Stored:
    """`stack`, checked. `usual` is whether its family's stacks are transposed, if they agree.

    A stack that fits both ways lies as the layer's other stack does.
    """
    ways, habit = stack.ways(), set() if usual is None else {usual}
    if len(ways) == 2:
        told = partner.ways() if partner and not partner.stored.in_blocks else set()
        ways = told if len(told) == 1 else habit
        # A quantiser may have turned only the stack that it quantised.
        if partner and habit and partner.stored.quantized != stack.stored.quantized:
            ways &= habit
        if not ways:
            raise stack.stored.data.error(
                f"its shape, {list(stack.stored.data.shape)}, fits both [E, N, K] and [E, K, N], "
                f"and the layer's other stack does not tell which it is"
            )
    return stack.stored.checked(stack.shape, True in (ways or habit))


def interleaved(halves: Tensor) -> Tensor:
    """[E, 2I, ...] with gate's rows and then up's, to rows that alternate."""
    return halves.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def with_scales_interleaved(weight: QuantizedWeight) -> QuantizedWeight:
    """Gate's and up's outer scales become one for each row, and alternate."""
    data, _, row_scale = weight.raw_arguments
    if row_scale is not None:
        row_scale = interleaved(row_scale.repeat_interleave(data.shape[1] // row_scale.shape[1], 1))
    return weight._with_scale_per_row(row_scale)


def with_rows_interleaved(halves: QuantizedWeight) -> QuantizedWeight:
    """Not for FP8's blocks, each of which scales adjacent rows."""
    data, scale, row_scale = halves.raw_arguments
    scale = None if scale is None else interleaved(scale)
    return with_scales_interleaved(halves._part((interleaved(data), scale, row_scale)))


def with_shared_scales(weight: Any) -> Any:
    """NVFP4 whose rows all have their expert's global scale keeps it once, as usual."""
    data, scale, row_scale = weight.raw_arguments
    if scale is None or row_scale is None or row_scale.is_meta:
        return weight
    shared = row_scale[:, :1].contiguous()
    same = torch.equal(row_scale, shared.expand_as(row_scale))
    return weight._part((data, scale, shared)) if same else weight
