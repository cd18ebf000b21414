"""NVFP4 weights."""

from torch import Tensor

from .base import RawWeight
from .checks import FLOATS, check_block_size, check_tensor, finite_magnitudes, fp32_scale
from .fp4 import Fp4Weight, from_e2m1
from .fp8 import E4M3, MAX_E4M3_BYTE
from .swizzle import NVFP4_BLOCK, unswizzle


def dequantize_nvfp4(data: Tensor, scale: Tensor) -> Tensor:
    """Code times row-major block scale, exactly, in FP32."""
    return from_e2m1(data) * scale.view(E4M3).float().repeat_interleave(NVFP4_BLOCK, -1)


class Nvfp4Weight(Fp4Weight):
    """E2M1 codes, with an E4M3 scale for each 16 values and an FP32 scale for each expert."""

    _name = "nvfp4"
    _block_k = NVFP4_BLOCK
    _e4m3_part = 1
    _dequantize_blocks = staticmethod(dequantize_nvfp4)

    @staticmethod
    def _matches(weight: RawWeight) -> bool:
        return weight[1] is not None and weight[1].dtype == E4M3

    @classmethod
    def from_checkpoint(
        cls, data: Tensor, scale: Tensor, global_scale: Tensor, *, in_place: bool = False
    ) -> "Nvfp4Weight":
        """Codes [E, N, K/2], row-major scales [E, N, K/16] and global scales [E]. Both multiply.

        Global scales [E, 2] have gate's, for the first half of the rows, and then up's.
        """
        data, scale = cls._checked_bytes(data, scale, E4M3, MAX_E4M3_BYTE, in_place)
        check_tensor("global_scale", global_scale, FLOATS, like=data)
        experts, n, _ = data.shape
        halves = global_scale.shape == (experts, 2) and n % 2 == 0
        if global_scale.shape != (experts,) and not halves:
            raise ValueError(
                f"global_scale: shape must be [E] = [{experts}], or [E, 2] for the two halves of "
                f"an even N; got {list(global_scale.shape)} for N = {n}"
            )
        factors = fp32_scale("global_scale", global_scale, in_place)
        weight = cls((data, scale.view(E4M3), factors if halves else factors[:, None]))
        weight._concatenated = halves
        if not in_place:
            weight._check_range("global_scale")
        return weight

    @classmethod
    def quantize(cls, weight: Tensor) -> "Nvfp4Weight":
        """Quantises [E, N, K], each expert as `quantize_nvfp4` does."""
        from .._quantize import quantize_nvfp4  # the raw ops' CPU path imports this module

        check_tensor("weight", weight, FLOATS)
        _, n, k = weight.shape
        check_block_size("weight", k, NVFP4_BLOCK)
        for expert in weight:
            finite_magnitudes(expert.detach())
        data, swizzled, global_scale = quantize_nvfp4(weight)
        return cls.from_checkpoint(data, unswizzle(swizzled, n, k), global_scale)
