"""Finds the values of a quantised weight that would not load as the numbers they stand for.

Scales are looked at first. Codes are read only for an expert with an extreme scale, and as bytes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import nvfp4
from .operand import FP8_BLOCK, MX_BLOCK, Operand, e8m0_values

_E4M3 = torch.float8_e4m3fn
# No code, times a block scale if it has one, leaves FP32's range under a scale between these.
_SAFE_SCALES = 2.0**-126, 2.0**115
_SAFE_E8M0_BYTES = 1, 252


def has_nan(data: Tensor) -> bool:
    """E4M3's NaNs are the largest signed and the largest unsigned byte, so nothing is allocated."""
    if data.is_meta or not data.numel():
        return False
    return bool((data.view(torch.int8).max() == 0x7F) | (data.view(torch.uint8).max() == 0xFF))


def _largest_fp8(data: Tensor, down: int, across: int) -> Tensor:
    """The largest magnitude in each block of [..., N, K]."""
    n, k = data.shape[-2:]
    magnitudes = F.pad(data.view(torch.uint8) & 0x7F, (0, -k % across, 0, -n % down))
    by_row = magnitudes.unflatten(-1, (-1, across)).amax(-1)
    return by_row.unflatten(-2, (-1, down)).amax(-2).view(_E4M3).float()


def _largest_fp4(data: Tensor, block: int) -> Tensor:
    """The largest magnitude in each block of a row."""
    codes = torch.maximum(data & 7, data >> 4 & 7).unflatten(-1, (-1, block // 2)).amax(-1)
    return nvfp4.decode_codes(codes)[..., 0::2]


def _largest_and_scales(weight: Operand, expert: int) -> tuple[Tensor, Tensor]:
    """The largest magnitude that each outermost scale of an expert multiplies, and those scales."""
    data, scale, row_scale = (None if part is None else part[expert] for part in weight)
    assert data is not None
    if row_scale is None:
        assert scale is not None
        if scale.dtype != torch.float32:
            return _largest_fp4(data, MX_BLOCK), e8m0_values(scale)
        return _largest_fp8(data.unflatten(0, (len(scale), -1)), FP8_BLOCK, FP8_BLOCK), scale
    if scale is None:
        largest = _largest_fp8(data, 1, data.shape[1])
    else:
        largest = _largest_fp4(data, nvfp4.BLOCK) * scale.float()
    return largest.view(len(row_scale), -1).amax(1), row_scale


def check_range(name: str, weight: Operand) -> None:
    """Refuses a scale, called `name`, under which values become infinite or all zero in FP32."""
    scales = weight.scale if weight.row_scale is None else weight.row_scale
    if scales is None or weight.data.is_meta or not weight.data.numel():
        return
    least, most = _SAFE_SCALES if scales.is_floating_point() else _SAFE_E8M0_BYTES
    magnitudes = (scales.abs() if scales.is_floating_point() else scales).flatten(1)
    extreme = (magnitudes.amin(1) < least) | (magnitudes.amax(1) > most)
    for expert in extreme.nonzero().flatten().tolist():
        largest, factors = _largest_and_scales(weight, expert)
        values = largest * factors
        for outcome, faulty in (
            ("infinity", values.isinf()),
            ("zeros", (values == 0) & (largest != 0)),
        ):
            if faulty.any():
                got = scales[expert][faulty][0].item()
                raise ValueError(
                    f"{name}: must not turn non-zero codes into {outcome}; got "
                    f"{got if scales.is_floating_point() else f'the byte {got}'}"
                    f"{f' in expert {expert}' if len(scales) > 1 else ''}"
                )
