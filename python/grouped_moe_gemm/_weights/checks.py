"""The checks of arguments that the formats' constructors share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime.library import packed, require_tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def check_tensor(
    name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], like: Tensor | None = None
) -> None:
    require_tensor(name, tensor)
    if tensor.dtype not in dtypes:
        raise ValueError(
            f"{name}: dtype must be {' or '.join(map(str, dtypes))}; got {tensor.dtype}"
        )
    if like is None and tensor.dim() != 3:
        raise ValueError(
            f"{name}: must have the three axes [E, N, K]; got shape {list(tensor.shape)}"
        )
    if like is not None and tensor.device != like.device:
        raise ValueError(
            f"{name}: must be on the device of data, {like.device}; got {tensor.device}"
        )


def check_values(name: str, valid: Tensor, need: str) -> None:
    if not valid.is_meta and not valid.all():
        raise ValueError(f"{name}: {need}; {int((~valid).sum())} of {valid.numel()} are not")


def check_block_size(name: str, k: int, block: int) -> None:
    if k % block:
        raise ValueError(
            f"{name}: there is a scale for each {block} values, "
            f"so K must be a multiple of {block}; got K = {k}"
        )


def checked_layout(name: str, tensor: Tensor, in_place: bool) -> Tensor:
    result = packed(tensor)
    if in_place and result is not tensor:
        raise ValueError(
            f"{name}: must be contiguous and 16-byte aligned to be read in place; got strides "
            f"{list(tensor.stride())} at storage offset {tensor.storage_offset()}"
        )
    return result


def fp32_scale(name: str, scale: Tensor, in_place: bool) -> Tensor:
    if in_place:
        if scale.dtype != torch.float32:
            raise ValueError(
                f"{name}: dtype must be torch.float32 to be read in place; got {scale.dtype}"
            )
        return checked_layout(name, scale.detach(), in_place)
    scale = packed(scale.detach().float())
    check_values(name, scale.isfinite(), "every value must be finite")
    return scale


def finite_magnitudes(values: Tensor) -> Tensor:
    magnitudes = values.abs()
    check_values("weight", magnitudes.isfinite(), "every value must be finite")
    return magnitudes
