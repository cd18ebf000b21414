"""Copies ranges of a tensor's axis, for a tensor of any dtype."""

from collections.abc import Sequence

import torch
from torch import Tensor


def take(tensor: Tensor, axis: int, *ranges: range) -> Tensor:
    """A copy of those ranges of an axis. A transposed view stays one."""
    if tensor.dim() == 3 and tensor.element_size() > 1 and tensor.stride(1) == 1 < tensor.stride(2):
        return _joined(tensor.mT, (0, 2, 1)[axis], ranges).mT
    if tensor.element_size() == 1:  # torch cannot copy strided views of some one-byte floats
        return _joined(tensor.view(torch.uint8), axis, ranges).view(tensor.dtype)
    return _joined(tensor, axis, ranges)


def _joined(tensor: Tensor, axis: int, ranges: Sequence[range]) -> Tensor:
    parts = [tensor.narrow(axis, one.start, len(one)) for one in ranges]
    return torch.cat(parts, axis).contiguous()


def covering_blocks(values: range, size: int) -> range:
    """The blocks of `size` that cover `values`, which starts on an edge unless it is empty."""
    return range(values.start // size, -(-values.stop // size)) if values else range(0)
