"""Brings FP32 values within FP16's range, for a GEMM to multiply."""

import torch
from torch import Tensor

_EXPONENT = 0x7F800000


def range_factors(values: Tensor, dim: int, limit: float) -> Tensor:
    """The least powers of two, from 1 on, that divide each line along `dim` to below `limit`.

    Values that are not finite do not count, so that they spoil no others.
    """
    if values.numel() == 0:
        return values.sum(dim, keepdim=True) + 1
    ratios = (values.abs().nan_to_num(0.0, 0.0).amax(dim, keepdim=True) * (2 / limit)).clamp_min(1)
    return (ratios.view(torch.int32) & _EXPONENT).view(torch.float32)
