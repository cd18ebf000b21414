"""The quantisers on the CPU. They give the bits of the CUDA kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._weights.fp4 import MAX_E2M1, to_e2m1
from .._weights.fp8 import FP8_BLOCK, MAX_E4M3, NAN_E4M3_BYTE
from .._weights.nvfp4 import NVFP4_BLOCK
from .._weights.swizzle import swizzle

_MIN_SCALE = torch.finfo(torch.float32).tiny


def rounded_through_fp8(x: Tensor, block: int) -> Tensor:
    """Each scale group of `block` values as the nearest E4M3 values times amax / 448."""
    if x.numel() == 0:
        return x
    groups = F.pad(x.float(), (0, -x.shape[-1] % block)).unflatten(-1, (-1, block))
    amax = groups.abs().nan_to_num(0.0, torch.inf).amax(-1, keepdim=True)
    scale = (amax / MAX_E4M3).clamp_min(_MIN_SCALE)
    values = (groups / scale).to(torch.float8_e4m3fn).float() * scale
    return values.flatten(-2)[..., : x.shape[-1]].to(x.dtype)


def round_through_fp8(input: Tensor, block: int, out: Tensor) -> None:
    out.copy_(rounded_through_fp8(input, block))


def quantize_fp8(
    x: Tensor, block: int | None, data: Tensor, scales: Tensor, saturate: bool = True
) -> None:
    if x.numel() == 0:
        scales.fill_(_MIN_SCALE)
        return
    k = x.shape[-1]
    size = k if block is None else min(block, k)
    groups = F.pad(x.float(), (0, -k % size)).unflatten(-1, (-1, size))
    amax = groups.abs().nan_to_num(0.0, 0.0 if saturate else torch.inf).amax(-1, keepdim=True)
    scale = (amax / MAX_E4M3).clamp_min(_MIN_SCALE)
    values = (groups / scale).flatten(-2)[..., :k].clamp(-MAX_E4M3, MAX_E4M3)
    codes = values.to(torch.float8_e4m3fn).view(torch.uint8)
    data.view(torch.uint8).copy_(codes.masked_fill(values.isnan(), NAN_E4M3_BYTE))
    scales.copy_(scale.view(scales.shape))


def _tiles_of(x: Tensor, down: int, across: int) -> tuple[Tensor, Tensor]:
    """[N, K] in tiles [N / down, down, K / across, across], and their scales."""
    tiles = F.pad(x.float(), (0, -x.shape[-1] % across, 0, -x.shape[-2] % down))
    tiles = tiles.unflatten(-1, (tiles.shape[-1] // across, across))
    tiles = tiles.unflatten(-3, (tiles.shape[-3] // down, down))
    amax = tiles.abs().nan_to_num(0.0, torch.inf).amax((-3, -1), keepdim=True)
    return tiles, (amax * (1 / MAX_E4M3)).clamp_min(_MIN_SCALE)


def _codes(tiles: Tensor, scale: Tensor) -> Tensor:
    return (tiles * scale.reciprocal()).to(torch.float8_e4m3fn)


def _untiled(tiles: Tensor, like: Tensor) -> Tensor:
    return tiles.flatten(-2).flatten(-3, -2)[..., : like.shape[-2], : like.shape[-1]]


def rounded_in_tiles(x: Tensor, down: int, across: int) -> Tensor:
    """`x` as training in FP8 multiplies it, with a scale for each tile, in FP32."""
    tiles, scale = _tiles_of(x, down, across)
    return _untiled(_codes(tiles, scale).float() * scale, x)


def rounded_by_column(x: Tensor) -> Tensor:
    """Likewise in runs of rows, with scales rounded up as column_scales.cuh packs them."""
    tiles, scale = _tiles_of(F.pad(x, (0, x.shape[-1] % 2)), FP8_BLOCK, 1)
    bits = scale.view(torch.int32) + 0xFFFF & ~0xFFFF
    bits[..., 1::2, :] |= bits[..., ::2, :] >> 16
    scale = bits.view(torch.float32)
    return _untiled(_codes(tiles, scale).float() * scale, x)


def quantize_blocks(weight: Tensor, data: Tensor, scales: Tensor) -> None:
    for expert, matrix in enumerate(weight):
        tiles, scale = _tiles_of(matrix, FP8_BLOCK, FP8_BLOCK)
        data[expert] = _untiled(_codes(tiles, scale), matrix)
        scales[expert] = scale.view(scales.shape[1:])


def quantize_nvfp4(
    x: Tensor, packed: Tensor, scales: Tensor, global_scale: Tensor, find_global_scale: bool
) -> None:
    blocks = x.float().unflatten(-1, (x.shape[-1] // NVFP4_BLOCK, NVFP4_BLOCK))
    magnitudes = blocks.abs()
    if find_global_scale:
        finite = F.pad(magnitudes.nan_to_num(0.0, 0.0).flatten(-3), (0, 1))
        found = finite.amax(-1) / (MAX_E2M1 * MAX_E4M3)
        global_scale.copy_(found.clamp_min(_MIN_SCALE))
    factor = global_scale.view(*x.shape[:-2], 1, 1)

    amax = magnitudes.amax(-1)
    wanted = torch.where(amax == 0, 0.0, amax / (MAX_E2M1 * factor)).abs()
    scale = wanted.clamp_max(MAX_E4M3).to(torch.float8_e4m3fn)
    unit = (scale.float() * factor)[..., None]
    values = torch.where(unit.abs() > 0, blocks / unit, 0.0)
    packed.view(torch.uint8).copy_(to_e2m1(values.flatten(-2)))
    scale_bytes = scale.view(torch.uint8).masked_fill(wanted.isnan(), NAN_E4M3_BYTE)
    scales.view(torch.uint8).copy_(swizzle(scale_bytes))
