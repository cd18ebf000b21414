"""Refuses the values of a checkpoint that the type they are loaded as does not hold."""

import torch
from torch import Tensor

from .._weights import QuantizedWeight
from ._files import Entry


def largest_of(values: Tensor) -> float:
    """NaN if any value is. It allocates nothing of the tensor's size."""
    if values.is_meta or not values.numel():
        return 0.0
    return torch.stack(values.aminmax()).abs().max().item()


def _beyond(entry: Entry, largest: float, dtype: torch.dtype) -> ValueError:
    return entry.error(f"every value must be finite in {dtype}; got a magnitude of {largest:.6g}")


def converted(entry: Entry, values: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """`values`, which are `entry`'s or a part of them, as `dtype`."""
    if not dtype.is_floating_point:
        if not torch.equal(values.to(dtype).to(values.dtype), values):
            raise entry.error(f"every value must be one of {dtype}; got others, in {entry.dtype}")
        return values.to(device, dtype)
    result = values.to(device, dtype)
    if largest_of(result) < torch.inf:
        return result
    # Bounds and masks, which are scalars and vectors, may be stored as infinite. Weights may not.
    if values.dim() < 2 and not entry.key.endswith("weight"):
        values = values[~values.isinf()]
        if largest_of(values.to(dtype)) < torch.inf:
            return result
    raise _beyond(entry, largest_of(values), dtype)


def require_range(entry: Entry, weight: QuantizedWeight, dtype: torch.dtype) -> None:
    """`weight` is one expert. It is dequantised only if its scales leave room for doubt."""
    bound = weight._max_code
    for scale in weight.raw_arguments[1:]:
        if scale is not None and scale.numel():
            if scale.element_size() == 1:  # these are never negative, so they sort as bytes
                scale = scale.view(torch.uint8).amax().view(scale.dtype)[None]
            bound *= largest_of(weight._scale_values(scale[0]))
    if bound > torch.finfo(dtype).max and not largest_of(weight.dequantize(dtype)) < torch.inf:
        raise _beyond(entry, largest_of(weight.dequantize(torch.float32)), dtype)


def dequantized(entry: Entry, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    require_range(entry, weight, dtype)
    return weight.dequantize(dtype)
