"""Keeps a module's casts from rounding its routing's biases and scales."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

Conversion = Callable[[Tensor], Tensor]


def sparing(convert: Conversion, tensors: Iterable[Tensor | None]) -> Conversion:
    """`convert`, as `nn.Module._apply` takes it, but any cast makes `tensors` FP32.

    Their gradients follow them. Routing is computed in FP32, whatever the module's type.
    """
    spared = [one for tensor in tensors if tensor is not None for one in (tensor, tensor.grad)]

    def converted(tensor: Tensor) -> Tensor:
        result = convert(tensor)
        if result.dtype != tensor.dtype and any(tensor is one for one in spared):
            return tensor.to(result.device, torch.float32)
        return result

    return converted
