"""E2M1 codes and NVFP4's swizzled scales, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 16
LARGEST_CODE = 6.0
LARGEST_E4M3 = 448.0
LARGEST_E4M3_BYTE, NAN_E4M3_BYTE = 0x7E, 0x7F
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _atoms(rows: int, blocks: int) -> tuple[int, int]:
    """Scales come in atoms of 128 rows by 4 scales: how many lie down, and how many across."""
    return (rows + 127) // 128, (blocks + 3) // 4


def swizzled_bytes(rows: int, k: int) -> int:
    down, across = _atoms(rows, k // BLOCK)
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
    down, across = _atoms(rows, k // BLOCK)
    atoms = swizzled[..., : down * across * 512].reshape(*batch, down, across, 32, 4, 4)
    linear = atoms.transpose(-2, -4).reshape(*batch, 128 * down, 4 * across)
    return linear[..., :rows, : k // BLOCK]


def expert_rows(buffer: Tensor, experts: int, size: int, stride: int | None) -> Tensor:
    """uint8 [experts, size]: each expert's bytes, which lie `stride` apart in `buffer`."""
    buffer = buffer.view(torch.uint8)
    if buffer.dim() > 1 and stride in (None, buffer.stride(0)):
        return buffer.flatten(1)[:, :size]
    step = size if stride is None or experts <= 1 else stride
    return buffer.contiguous().as_strided((experts, size), (step, 1))


def decode_codes(packed: Tensor) -> Tensor:
    """Bytes [..., K/2] to FP32 [..., K]."""
    values = torch.tensor(
        [*_MAGNITUDES, *(-m for m in _MAGNITUDES)], dtype=torch.float32, device=packed.device
    )
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], -1)
    return pairs[packed.view(torch.uint8).int()].flatten(-2)


def encode_codes(values: Tensor) -> Tensor:
    """FP32 [..., K] to the nearest codes, ties to even, as uint8 [..., K/2]."""
    magnitude = values.abs()
    codes = values.signbit().to(torch.uint8) * 8
    for upper in range(1, len(_MAGNITUDES)):
        middle = (_MAGNITUDES[upper - 1] + _MAGNITUDES[upper]) / 2
        codes += magnitude > middle if upper % 2 else magnitude >= middle
    return codes[..., 0::2] | codes[..., 1::2] << 4


def decode(packed: Tensor, linear_scales: Tensor) -> Tensor:
    """Code times block scale, exactly, in FP32."""
    scales = linear_scales.view(torch.float8_e4m3fn).float()
    return decode_codes(packed) * scales.repeat_interleave(BLOCK, -1)
