"""MXFP4 weights."""

import torch
from torch import Tensor

from .base import RawWeight
from .checks import FLOATS, check_block_size, check_tensor, finite_magnitudes
from .fp4 import Fp4Weight, from_e2m1, to_e2m1

MX_BLOCK = 32


def _from_e8m0(scale: Tensor) -> Tensor:
    """2^(byte - 127) in FP32. As in the kernels, the byte 0 counts as zero."""
    return (scale.view(torch.uint8).int() << 23).view(torch.float32)


class Mxfp4Weight(Fp4Weight):
    """E2M1 codes, with a power of two for each 32 values."""

    _name = "mxfp4"
    _block_k = MX_BLOCK
    _fp8_activations = True
    _scale_values = staticmethod(_from_e8m0)

    @staticmethod
    def _matches(weight: RawWeight) -> bool:
        return weight[1] is not None and weight[1].dtype in (torch.uint8, torch.float8_e8m0fnu)

    @staticmethod
    def _dequantize_blocks(data: Tensor, scale: Tensor) -> Tensor:
        return from_e2m1(data) * _from_e8m0(scale).repeat_interleave(MX_BLOCK, -1)

    @classmethod
    def from_checkpoint(
        cls, data: Tensor, scale: Tensor, *, in_place: bool = False
    ) -> "Mxfp4Weight":
        """Codes [E, N, K/2] and E8M0 bytes [E, N, K/32]; a value is code * 2^(byte - 127)."""
        weight = cls((*cls._checked_bytes(data, scale, torch.float8_e8m0fnu, 0xFE, in_place), None))
        if not in_place:
            weight._check_range("scale")
        return weight

    @classmethod
    def quantize(cls, weight: Tensor) -> "Mxfp4Weight":
        """Quantises [E, N, K]; a scale is the least power of two that is at least amax / 6."""
        check_tensor("weight", weight, FLOATS)
        experts, n, k = weight.shape
        check_block_size("weight", k, MX_BLOCK)
        data = weight.new_empty((experts, n, k // 2), dtype=torch.uint8)
        scale = weight.new_empty((experts, n, k // MX_BLOCK), dtype=torch.uint8)
        for expert in range(experts):
            blocks = weight[expert].detach().float().reshape(n, k // MX_BLOCK, MX_BLOCK)
            # 6 is 1.5 * 2^2, so a mantissa above 1.5 must carry into the exponent.
            bits = finite_magnitudes(blocks).amax(-1).view(torch.int32)
            exponent = ((bits + 0x3FFFFF >> 23) - 2).clamp_min(1)
            scale[expert] = exponent
            data[expert] = to_e2m1(
                (blocks / (exponent << 23).view(torch.float32)[..., None]).flatten(1)
            )
        return cls.from_checkpoint(data, scale)
