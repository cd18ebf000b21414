"""Expert weights in every format, with float64 values that follow the formats' definitions."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import nvfp4_cases
import pytest
import torch
from checking import assert_rows_close, poisoned
from nvfp4_cases import random_bytes

import grouped_moe_gemm as gmg

FORMATS = ["dense", "transposed", "fp8", "fp8_channel", "fp8_tensor", "nvfp4", "mxfp4", "int4"]
DTYPES = [torch.bfloat16, torch.float16]
E4M3 = torch.float8_e4m3fn
E8M0_VALUES = torch.tensor([0, *(math.ldexp(1, b - 127) for b in range(1, 255))], dtype=float)

every_format = pytest.mark.parametrize("format", FORMATS)
both_dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=["bf16", "fp16"])


def k_step(format):
    """K must be a multiple of this."""
    return {"nvfp4": 16, "mxfp4": 32, "int4": 32, "int4_long": 8}.get(format, 1)


def fp8_values(data):
    data = data.view(torch.uint8)
    return nvfp4_cases.e4m3(data) * torch.where(data < 0x80, 1, -1)


def every_code_in_every_place(scales, block, k=128):
    """Codes [1, N, K/2] and scales [1, N, K/block]; each place in a row meets every pair."""
    row = torch.arange(16 * len(scales))[:, None]
    codes = ((row + torch.arange(k) * 3) % 16).to(torch.uint8)
    scale = torch.tensor(scales, dtype=torch.uint8)[
        (row // 16 + torch.arange(k // block)) % len(scales)
    ]
    if block == 32:  # MXFP4's byte 0 loads only over zeros
        codes *= (scale != 0).repeat_interleave(block, 1)
    return (codes[:, 0::2] | codes[:, 1::2] << 4)[None], scale[None]


def mxfp4_values(data, scale):
    factors = E8M0_VALUES.to(scale.device)[scale.int()]
    return nvfp4_cases.code_values(data) * factors.repeat_interleave(32, -1)


@dataclass
class WeightCase:
    given: object  # what the package takes
    rows: Callable  # (expert, slice of rows) -> float64 values, on `home`
    home: str

    def exact(self):
        """All values, on the CPU."""
        experts = range(self.given.shape[0])
        return torch.stack([self.rows(e, slice(None)) for e in experts]).cpu()

    def times(self, x, expert):
        """x @ weight[expert].T, on the CPU. A few rows at a time keep the memory small."""
        x, firsts = x.to(self.home).double(), range(0, max(self.given.shape[1], 1), 4096)
        return torch.cat([x @ self.rows(expert, slice(i, i + 4096)).T for i in firsts], 1).cpu()


def dequantized(weight, device):
    """A quantised weight on the CPU, with the values that it gives itself."""
    values = weight.dequantize(torch.float64)
    return WeightCase(weight.to(device), lambda e, r: values[e, r], "cpu")


def random_int4(experts, n, k, device, group=32, scale_dtype=torch.bfloat16, zero_points=False):
    """`group` is None for whole rows. Scales have either sign, as some quantisers give them.

    They have four bits, so that every value fits BF16.
    """
    home = device if experts * n * k > 1 << 19 else "cpu"
    data = random_bytes(experts * n * k // 2, device=home).view(torch.int32)
    data, shape = data.view(experts, n, k // 8), (experts, n, k // group if group else 1)
    signs = torch.randint(2, shape, device=home) * 2 - 1
    step = 2.0 ** round(math.log2(max(k, 1) ** -0.5 / 50))
    scale = (torch.randint(5, 16, shape, device=home) * signs * step).to(scale_dtype)
    zeros = torch.randint(-8, 9, shape, dtype=torch.int8, device=home) if zero_points else None

    def rows(e, r):
        codes = (data[e, r, :, None] >> torch.arange(0, 32, 4, device=home) & 15).flatten(1) - 8
        if zero_points:
            codes = codes - zeros[e, r].repeat_interleave(group or k, -1)
        return codes * scale[e, r].double().repeat_interleave(group or k, -1)

    return WeightCase(gmg.Int4Weight.from_checkpoint(data, scale, zeros).to(device), rows, home)


def random_weight(format, experts, n, k, device, dtype=torch.bfloat16):
    """Values near 1/sqrt(K). Small ones are drawn on the CPU, so every device meets the same."""
    if format.startswith("int4"):  # only long groups multiply in FP8
        group = 32 if format == "int4" else None if k % 128 else 128
        return random_int4(experts, n, k, device, group, dtype)
    home = device if experts * n * k > 1 << 19 else "cpu"
    size = max(k, 1) ** -0.5

    def factors(*shape):
        return (torch.rand(shape, device=home) + 0.5) * size

    def normal(deviation):
        return torch.empty(experts, n, k, dtype=dtype, device=home).normal_(0, deviation)

    if format in ("dense", "transposed"):
        data = normal(size)
        given = data.to(device) if format == "dense" else data.to(device).mT.contiguous().mT
        return WeightCase(given, lambda e, r: data[e, r].double(), home)

    if format.startswith("fp8"):
        data, granularity = normal(64).clamp_(-448, 448).to(E4M3), format[4:] or "block"
        shape = {"tensor": (), "channel": (n,), "block": (-(-n // 128), -(-k // 128))}[granularity]
        scale = factors(experts, *shape) / 64

        def rows(e, r):
            if granularity == "block":
                spread = scale[e].repeat_interleave(128, 0)[:n][r].repeat_interleave(128, 1)[:, :k]
            else:
                spread = scale[e, r, None] if granularity == "channel" else scale[e]
            return fp8_values(data[e, r]) * spread.double()

        weight = gmg.Fp8Weight.from_checkpoint(data, scale, granularity=granularity)
        return WeightCase(weight.to(device), rows, home)

    data = random_bytes(experts, n, k // 2, device=home)
    if format == "nvfp4":
        scale = random_bytes(experts, n, k // 16, device=home, low=48, high=64)
        overall = factors(experts) / 3
        return WeightCase(
            gmg.Nvfp4Weight.from_checkpoint(data, scale, overall).to(device),
            lambda e, r: nvfp4_cases.values(data[e, r], scale[e, r]) * overall[e].double(),
            home,
        )
    middle = 127 + round(math.log2(size / 4))
    scale = random_bytes(experts, n, k // 32, device=home, low=middle - 1, high=middle + 2)
    weight = gmg.Mxfp4Weight.from_checkpoint(data, scale).to(device)
    return WeightCase(weight, lambda e, r: mxfp4_values(data[e, r], scale[e, r]), home)


def exact_group_gemm(x, weight, counts):
    """float64, for either layout of `x`; rows that belong to no expert are zero."""
    out, first = torch.zeros(*x.shape[:-1], weight.given.shape[1], dtype=float), 0
    for expert, count in enumerate(counts):
        count = max(count, 0)
        at = (expert, slice(count)) if x.dim() == 3 else slice(first, first + count)
        if len(x[at]):
            out[at] = weight.times(x[at], expert)
        first += count
    return out


def check_group_gemm(weight, counts, device, dtype=torch.bfloat16, padded=False, spare=3):
    """Rows that belong to no expert hold NaN, as does the output beforehand."""
    _, n, k = weight.given.shape
    if padded:
        x = torch.randn(len(counts), max(counts) + spare, k).to(dtype)
        x[torch.arange(x.shape[1]) >= torch.tensor(counts)[:, None]] = torch.nan
    else:
        x = torch.randn(sum(counts) + spare, k).to(dtype)
        x[sum(counts) :] = torch.nan
    out, assert_guards_intact = poisoned((*x.shape[:-1], n), dtype, device)
    given = x.to(device), weight.given, torch.tensor(counts, device=device)
    gmg.moe_group_gemm(*given, quantize_activations=False, out=out)
    assert_rows_close(out, exact_group_gemm(x, weight, counts))
    assert_guards_intact()
