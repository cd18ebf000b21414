"""NVFP4's swizzled scales, which `quantize_nvfp4` writes and the tile GEMM reads."""

import torch
import torch.nn.functional as F
from torch import Tensor

NVFP4_BLOCK = 16


def _atoms(rows: int, blocks: int) -> tuple[int, int]:
    """Scales come in atoms of 128 rows by 4 scales: how many lie down, and how many across."""
    return (rows + 127) // 128, (blocks + 3) // 4


def swizzled_bytes(rows: int, k: int) -> int:
    down, across = _atoms(rows, k // NVFP4_BLOCK)
    return down * across * 512


def swizzle(linear: Tensor) -> Tensor:
    """uint8 [..., rows, blocks] to [..., bytes], with zeros as padding."""
    *batch, rows, blocks = linear.shape
    down, across = _atoms(rows, blocks)
    padded = F.pad(linear, (0, 4 * across - blocks, 0, 128 * down - rows))
    atoms = padded.reshape(*batch, down, 4, 32, across, 4).transpose(-2, -4)
    return atoms.reshape(*batch, down * across * 512).contiguous()


def unswizzle(swizzled: Tensor, rows: int, k: int) -> Tensor:
    """uint8 [..., at least bytes] to [..., rows, K/16]."""
    *batch, _ = swizzled.shape
    down, across = _atoms(rows, k // NVFP4_BLOCK)
    atoms = swizzled[..., : down * across * 512].reshape(*batch, down, across, 32, 4, 4)
    linear = atoms.transpose(-2, -4).reshape(*batch, 128 * down, 4 * across)
    return linear[..., :rows, : k // NVFP4_BLOCK]


def expert_rows(buffer: Tensor, experts: int, size: int, stride: int | None) -> Tensor:
    """uint8 [experts, size]: each expert's bytes, which lie `stride` apart in `buffer`."""
    buffer = buffer.view(torch.uint8)
    if buffer.dim() > 1 and stride in (None, buffer.stride(0)):
        return buffer.flatten(1)[:, :size]
    step = size if stride is None or experts <= 1 else stride
    return buffer.contiguous().as_strided((experts, size), (step, 1))
