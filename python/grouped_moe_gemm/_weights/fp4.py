"""E2M1 codes, and what the formats that are made of them share."""

import torch
from torch import Tensor

from .base import QuantizedWeight
from .checks import check_block_size, check_tensor, check_values, checked_layout

MAX_E2M1 = 6.0
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def from_e2m1(packed: Tensor) -> Tensor:
    """Bytes [..., K/2] to FP32 [..., K]."""
    values = torch.tensor(
        [*_MAGNITUDES, *(-m for m in _MAGNITUDES)], dtype=torch.float32, device=packed.device
    )
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], -1)
    return pairs[packed.view(torch.uint8).int()].flatten(-2)


def to_e2m1(values: Tensor) -> Tensor:
    """FP32 [..., K] to the nearest codes, ties to even, as uint8 [..., K/2]."""
    magnitude = values.abs()
    codes = values.signbit().to(torch.uint8) * 8
    for upper in range(1, len(_MAGNITUDES)):
        middle = (_MAGNITUDES[upper - 1] + _MAGNITUDES[upper]) / 2
        codes += magnitude > middle if upper % 2 else magnitude >= middle
    return codes[..., 0::2] | codes[..., 1::2] << 4


class Fp4Weight(QuantizedWeight):
    """Two codes to a byte, with a one-byte scale for each `_block_k` values of a row."""

    _values_per_byte = 2
    _max_code = MAX_E2M1

    @classmethod
    def _checked_bytes(
        cls, data: Tensor, scale: Tensor, scale_dtype: torch.dtype, max_byte: int, in_place: bool
    ) -> tuple[Tensor, Tensor]:
        """The codes and the scales, as uint8."""
        check_tensor("data", data, (torch.uint8, torch.float4_e2m1fn_x2))
        check_tensor("scale", scale, (scale_dtype, torch.uint8), like=data)
        (experts, n, row_bytes), block = data.shape, cls._block_k
        check_block_size("data", 2 * row_bytes, block)
        if scale.shape != (shape := (experts, n, 2 * row_bytes // block)):
            raise ValueError(
                f"scale: shape must be [E, N, K/{block}] = {list(shape)}; got {list(scale.shape)}"
            )
        scale = checked_layout("scale", scale.view(torch.uint8), in_place)
        if not in_place:
            check_values(
                "scale", scale <= max_byte, f"every byte must be from 0x00 to 0x{max_byte:02X}"
            )
        return checked_layout("data", data.view(torch.uint8), in_place), scale

    def _code_amax(self, data: Tensor, scale: Tensor) -> Tensor:
        codes = torch.maximum(data & 7, data >> 4 & 7)
        return from_e2m1(codes.unflatten(-1, (-1, self._block_k // 2)).amax(-1))[..., 0::2]
