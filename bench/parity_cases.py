"""Each raw op with its wrapper, on the shapes of real models."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class Pair:
    """Two calls that do the same work, each into its own tensor."""

    name: str
    raw: Callable[[], object]
    wrapper: Callable[[], object]
    raw_out: Tensor
    wrapper_out: Tensor


def _outputs(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> tuple[Tensor, Tensor]:
    """They differ, so that calls which write nothing cannot agree."""
    zeros = torch.zeros(shape, dtype=dtype, device=device)
    return zeros, zeros + 1


def _tiles(gmg: Any, n: int, k: int, device: str) -> Pair:
    tiles, experts = (16, 256) if device == "cuda" else (2, 3)

    def random_bytes(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, dtype=torch.uint8, device=device)

    x, w = random_bytes(0, 256, tiles * 64, k // 2), random_bytes(0, 256, experts, n, k // 2)
    x_scale = gmg.swizzle_scales(random_bytes(32, 80, tiles * 64, k // 16))
    w_scale = gmg.swizzle_scales(random_bytes(32, 80, experts, n, k // 16))
    alpha = torch.rand(experts, device=device) + 0.5
    ids = torch.randperm(experts, device=device)[:tiles].int()
    w_stride, scale_stride = w.stride(0), w_scale.stride(0)
    first, second = _outputs((tiles * 64, n), torch.bfloat16, device)
    op, function = gmg.ops.grouped_nvfp4_gemm_bf16_out, gmg.grouped_nvfp4_gemm_bf16
    return Pair(
        f"grouped_nvfp4_gemm_bf16 N={n} K={k}",
        lambda: op(x, w, x_scale, w_scale, alpha, ids, 64, 0, w_stride, scale_stride, first),
        lambda: function(
            x, w, x_scale, w_scale, alpha, ids, tile_rows=64,
            weight_stride=w_stride, weight_scale_stride=scale_stride, out=second,
        ),
        first,
        second,
    )  # fmt: skip


def pairs(gmg: Any, device: str) -> Iterator[Pair]:
    """The same inputs in every process. On the CPU the cases have fewer experts and rows."""
    torch.manual_seed(0)
    yield _tiles(gmg, 1024, 2048, device)
    yield _tiles(gmg, 2048, 512, device)
