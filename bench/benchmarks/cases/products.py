"""The cases of the matrix products, and of quantising."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..shapes import Matrix, Model
from ..weights import (
    BF16,
    DENSE,
    FP8,
    Weights,
    fp4_values,
    popularity,
    random_fp8,
    random_weights,
    resident,
    spread,
)
from .base import Case, sample


def _exact(x: Tensor, groups: Tensor, w: Weights) -> Tensor:
    """FP32 rows, sorted by group, times their groups' weights."""
    found, counts = (part.tolist() for part in groups.unique(return_counts=True))
    return torch.cat([r @ w.expert(g).T for g, r in zip(found, x.split(counts), strict=True)])


def _counts(rows: int, groups: int, variant: str) -> Tensor:
    """Uneven groups. The few rows of a decoding step are dealt out in turn."""
    torch.manual_seed(0)
    shares = popularity(groups)
    if variant == "skewed" and groups > 1:
        shares[0] = shares[1:].sum()
    elif variant == "sparse":
        shares[1::2] = 0
    elif rows <= 256:
        return torch.bincount(torch.arange(rows) % groups, minlength=groups)
    return torch.bincount(shares.multinomial(rows, True), minlength=groups)


class RouterGemm(Case):
    def __init__(self, model: Model, format: str, tokens: int) -> None:
        torch.manual_seed(0)
        self.x, self.w = (torch.randn(n, model.hidden, dtype=BF16) for n in (tokens, model.experts))
        self.out_dtype, self.rows = DENSE.get(format, torch.float32), sample(tokens)
        self.expected = self.x[self.rows].float() @ self.w.float().T
        self.flops, self.bytes = 2 * tokens * self.w.numel(), self.x.nbytes + self.w.nbytes
        if format == "fp32":
            self.limit = self.peer_limit = 1e-4


class Hgemm(Case):
    def __init__(self, matrix: Matrix, format: str, rows: int) -> None:
        self.b = resident(random_weights, format, 1, matrix.k, matrix.n).data[0]
        torch.manual_seed(rows)
        self.a, self.rows = torch.randn(rows, matrix.k, dtype=self.b.dtype), sample(rows)
        self.expected = self.a[self.rows].float() @ self.b.float()
        self.flops = 2 * rows * self.b.numel()
        self.bytes = self.a.nbytes + self.b.nbytes + 2 * rows * matrix.n


class Gemm(Case):
    """`a`, `b` and `offs` are a grouped product's arguments. `b` is a view of `w`."""

    takes_fp8_rows = True

    def __init__(self, matrix: Matrix, variant: str, rows: int) -> None:
        k, n, groups = matrix.sizes
        format = variant.removesuffix("-precise")
        format = "bf16" if format in ("dgrad", "wgrad", "skewed", "sparse") else format
        self.variant, self.w = variant, resident(random_weights, format, groups, n, k)
        if variant == "dgrad":
            self.w, k, n = replace(self.w, data=self.w.data.mT), n, k
        counts, self.rows = _counts(rows, groups, variant), sample(rows)
        self.counts, self.offs, self.b = counts.int(), counts.cumsum(0).int(), self.w.data.mT
        # With the weights' seed, a GPU would draw rows that equal rows of weights. Their products
        # all have one sign, which no library's fast accumulation sums within the limit.
        torch.manual_seed(rows)
        self.fp8 = self.takes_fp8_rows and format.startswith("fp8")
        if self.fp8:
            run = 128 if format == "fp8" else k
            self.a, scale = random_fp8(rows, k), (torch.rand(rows, -(-k // run)) + 0.5) / 64
            self.a_scale = scale if format == "fp8" else scale[:, 0].contiguous()
            values = self.a.view(torch.uint8)[self.rows].view(FP8).float()
            values *= spread(scale[self.rows], run, k)
        else:
            self.a = torch.randn(rows, k, dtype=DENSE.get(format, BF16))
            values = self.a[self.rows].float()
        owners = torch.searchsorted(counts.cumsum(0), self.rows, right=True)
        self.expected, self.flops = _exact(values, owners, self.w), 2 * rows * n * k
        self.bytes = self.w.bytes(int((counts > 0).sum())) + self.a.nbytes + 2 * rows * n
        if variant == "fp8-row":  # fast accumulation
            self.limit = self.peer_limit = 0.01


class WeightGradient(Gemm):
    def __init__(self, matrix: Matrix, variant: str, rows: int) -> None:
        super().__init__(matrix, variant, rows)
        dy, x = torch.randn(rows, matrix.n, dtype=BF16), self.a
        self.a, self.b, self.rows = dy.T, x, sample(matrix.n, 8)
        sizes = self.counts.tolist()
        parts = zip(dy[:, self.rows].split(sizes), x.split(sizes), strict=True)
        self.expected = torch.stack([left.float().T @ right.float() for left, right in parts])

    def compared(self, result: Any) -> Tensor:
        return super().compared(result.transpose(0, 1)).transpose(0, 1)


def gemm(matrix: Matrix, variant: str, rows: int) -> Gemm:
    return (WeightGradient if variant == "wgrad" else Gemm)(matrix, variant, rows)


class GroupGemm(Gemm):
    takes_fp8_rows = False


class Tiles(Case):
    """Tiles are sorted by expert, and use as many experts as they can."""

    def __init__(self, matrix: Matrix, variant: str, tiles: int) -> None:
        k, n, experts = matrix.sizes
        self.tile_rows, self.used = int(variant.removesuffix("-row")), min(tiles, experts)
        self.w, rows = resident(random_weights, "nvfp4", experts, n, k), tiles * self.tile_rows
        torch.manual_seed(tiles)
        self.x, self.rows = random_weights("nvfp4", 1, rows, k), sample(rows)
        self.x.global_scale.fill_(1)
        self.ids = (torch.arange(tiles) * self.used // tiles).int()
        values = fp4_values(self.x.data[0, self.rows], self.x.scale[0].float()[self.rows])
        self.expected = _exact(values, self.ids[self.rows // self.tile_rows], self.w)
        self.flops = 2 * rows * n * k
        self.bytes = self.w.bytes(self.used) + self.x.bytes(1) + 2 * rows * n


class Quantize(Case):
    def __init__(self, matrix: Matrix, format: str, rows: int) -> None:
        torch.manual_seed(0)
        self.format, self.x = format, torch.randn(rows, matrix.k, dtype=BF16)
        self.rows, self.flops = sample(rows), 0
        self.expected = self.x[self.rows].float()
        self.bytes = self.x.nbytes + self.x.numel() * (9 if format == "nvfp4" else 16) // 16
        self.limit = 0.13 if format == "nvfp4" else 0.04

    def compared(self, result: Any) -> Tensor:
        data, scale, k = result[0].view(torch.uint8)[self.rows], result[1], self.x.shape[1]
        if self.format == "nvfp4":
            blocks = scale.view(-1, -(-k // 64), 32, 4, 4).permute(0, 3, 2, 1, 4)
            linear = blocks.flatten(3).flatten(0, 2)[self.rows, : k // 16]
            return fp4_values(data, linear.view(FP8).float()) * result[2]
        scale = scale[self.rows].view(len(data), -1)
        return data.view(FP8).float() * spread(scale, 128 if self.format == "fp8" else k, k)
