"""Random weights as checkpoints store them, and their exact values."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from .shapes import INT4_GROUPS

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
DENSE = {"bf16": BF16, "fp16": torch.float16}
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
_Kept = TypeVar("_Kept")
_kept: dict[Hashable, Any] = {}


def spread(scale: Tensor, run: int, length: int, dim: int = -1) -> Tensor:
    """A scale for each value, from one for each run of values."""
    return scale.repeat_interleave(run, dim).narrow(dim, 0, length)


def fp4_values(codes: Tensor, scale: Tensor) -> Tensor:
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    values = torch.tensor(_E2M1, device=codes.device)[nibbles.int()]
    return values * scale.repeat_interleave(values.shape[-1] // scale.shape[-1], -1)


@dataclass
class Weights:
    """[E, N, K]. "fp8" has a scale for each 128 x 128 block, and "fp8-row" for each row."""

    format: str
    data: Tensor
    scale: Any = None
    global_scale: Any = None

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, n, words = self.data.shape
        values_a_word = 8 if self.format in INT4_GROUPS else 2 if "fp4" in self.format else 1
        return experts, n, words * values_a_word

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(t for t in (self.data, self.scale, self.global_scale) if t is not None)

    def expert(self, e: int) -> Tensor:
        """FP32 [N, K]."""
        data = self.data[e].detach()
        if self.format in DENSE:
            return data.float()
        scale = self.scale[e].float()
        if self.format == "fp8-row":
            return data.float() * scale[:, None]
        if self.format == "fp8":
            return data.float() * spread(spread(scale, 128, len(data), 0), 128, data.shape[1])
        if self.format in INT4_GROUPS:
            codes = (data[..., None] >> torch.arange(0, 32, 4, device=data.device).int() & 15) - 8
            return (codes.view(*scale.shape, -1) * scale[..., None]).flatten(1)
        if self.format == "mxfp4":
            return fp4_values(data, 2 ** (scale - 127))
        return fp4_values(data, scale) * self.global_scale[e]

    def in_bf16(self, experts: int) -> Tensor:
        return torch.stack([self.expert(e).to(BF16) for e in range(experts)])

    def bytes(self, experts: int) -> int:
        return experts * sum(t[0].nbytes for t in (self.data, self.scale) if t is not None)


def random_fp8(*shape: int) -> Tensor:
    """With a deviation of 64."""
    data = torch.empty(shape, dtype=FP8)
    for part in data.view(-1).split(1 << 28):
        part.copy_(torch.randn(part.shape, dtype=BF16).mul_(64).clamp_(-448, 448))
    return data


def random_weights(format: str, experts: int, n: int, k: int) -> Weights:
    """Weights of about unit gain."""

    def some_bytes(low: int, high: int, run: int) -> Tensor:
        return torch.randint(low, high, (experts, n, k // run), dtype=torch.uint8)

    if format in DENSE:
        return Weights(format, torch.randn(experts, n, k, dtype=DENSE[format]).mul_(k**-0.5))
    if format in INT4_GROUPS:
        scale = (torch.rand(experts, n, k // (INT4_GROUPS[format] or k)) + 0.5) * k**-0.5 / 4.8
        return Weights(format, some_bytes(0, 256, 2).view(torch.int32), scale.to(BF16))
    if format == "mxfp4":
        return Weights(format, some_bytes(0, 256, 2), some_bytes(118, 122, 32))
    if format == "nvfp4":
        data, scale = some_bytes(0, 256, 2), some_bytes(0x68, 0x78, 16).view(FP8)
        return Weights(format, data, scale, (torch.rand(experts) + 0.5) * k**-0.5 / 420)
    shape = (experts, n) if format == "fp8-row" else (experts, -(-n // 128), -(-k // 128))
    return Weights(format, random_fp8(experts, n, k), (torch.rand(shape) + 0.5) * k**-0.5 / 64)


def popularity(experts: int) -> Tensor:
    """Uneven, as trained routers are: the busiest expert gets two to three times the mean."""
    return (0.4 * torch.randn(experts)).exp()


def resident(build: Callable[..., _Kept], *arguments: Hashable) -> _Kept:
    """`build(*arguments)`, kept until other weights are wanted, and freed before they are built."""
    key = build, arguments, torch.get_default_device()
    if key not in _kept:
        _kept.clear()
        torch.manual_seed(0)
        _kept[key] = build(*arguments)
    return _kept[key]
