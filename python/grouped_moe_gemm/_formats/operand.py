"""Expert weights as the raw ops take them: three tensors, whose dtypes tell the format."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import nvfp4

FP8_BLOCK = 128
MX_BLOCK = 32


def e8m0_values(scale: Tensor) -> Tensor:
    """2^(byte - 127) in FP32. As in the kernels, the byte 0 counts as zero."""
    return (scale.view(torch.uint8).int() << 23).view(torch.float32)


class Operand(NamedTuple):
    """docs/reference/weights.md lists the forms."""

    data: Tensor
    scale: Tensor | None = None
    row_scale: Tensor | None = None

    def expert(self, index: int) -> Tensor:
        """One expert's values, FP32 [N, K]."""
        data, scale = self.data[index], None if self.scale is None else self.scale[index]
        n, k = data.shape
        if scale is None:
            values = data.float().contiguous()  # so that both orders are summed alike
        elif scale.dtype == torch.float32:
            rows = scale.repeat_interleave(FP8_BLOCK, 1)[:, : n // len(scale)].flatten(0, 1)
            values = data.float() * rows.repeat_interleave(FP8_BLOCK, 1)[:, :k]
        elif scale.dtype == torch.float8_e4m3fn:
            values = nvfp4.decode(data, scale)
        else:
            values = nvfp4.decode_codes(data) * e8m0_values(scale).repeat_interleave(MX_BLOCK, -1)
        if self.row_scale is None or n == 0:
            return values
        factors = self.row_scale[index]
        return values * factors.repeat_interleave(n // len(factors))[:, None]
