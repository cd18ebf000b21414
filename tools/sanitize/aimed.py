"""Small cases that between them run every kernel, for the sanitizer."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from grouped_moe_gemm import _C

from ..stress import gemms, layers, quantizers, routing
from ..stress.cases import Kind

Pins = dict[str, Any]
# Nothing that would copy an argument, fill a workspace or lead away from the kernel.
PLAIN: Pins = {"workspace": "untouched", "NaN group": None, "kernel": ""} | dict.fromkeys(
    ["portable", "views", "hostile", "long", "mixed", "halves", "mapped", "crowded", "some",
     "most experts", "quantize", "uncounted", "loud"], False,
)  # fmt: skip
LAYER: Pins = {"h": 288, "i": 160, "experts": 3, "top_k": 2, "groups": 1, "strays": 0.1, "skew": 1}
PORTABLE_FP8 = "gemm_portable_fp8_float8_e4m3fn"  # no layer uses it


class Aimed(NamedTuple):
    target: str
    registered: bool
    kind: Kind
    pinned: Pins


Ways = Iterator[tuple[Kind, Pins]]


def _gemm(kernel: Any) -> Ways:
    """The second case has hostile groups, and a K that wraps around the pipeline."""
    dtype, sizes = getattr(torch, kernel.dtype), [kernel.tokens + 1, 0, 19]
    pins = {"kernel": kernel.name, "n": kernel.weight_rows + 8, "k": 160, "spare": 3}
    hostile: Pins = {"hostile": True, "n": 72, "k": 1184}
    if kernel.dequantizes:
        format = "fp8_channel" if kernel.format == "fp8" and not kernel.promotes else kernel.format
        pins |= {"format": format, "dtype": dtype, "counts": sizes, "count dtype": torch.int32}
        yield gemms.moe_group_gemm, pins | {"padded": False}
        yield gemms.moe_group_gemm, pins | hostile | {"given counts": [19, -5, 2**31 - 1]}
        return
    lines = "odd" if kernel.name.startswith("gemm_elements") else "aligned"
    pins |= {"form": "m", "sizes": sizes, "orders": "rc", "lines": lines}
    hostile["ends"] = [19, -5, 2**31 - 1]
    if dtype.itemsize == 2:
        yield gemms.grouped_mm, pins | {"dtype": dtype}
        split_k = {"form": "k", "orders": "cr", "m": 72, "k": 650}
        yield gemms.grouped_mm, pins | {"dtype": dtype} | hostile | split_k
        return
    pins |= {"fast": not kernel.promotes, "blocks": kernel.unswapped}
    if kernel.unswapped:
        pins |= {"bias": None, "out_dtype": torch.bfloat16}
    yield gemms.scaled_grouped_mm, pins
    yield gemms.scaled_grouped_mm, pins | hostile | {"blocks": kernel.promotes}


def _named_layer(kernel: Any) -> Pins:
    format, dtype = re.findall(r"_([a-z0-9]+)_(b?float16)", kernel.name)[0]
    return LAYER | {"kernel": kernel.name, "format": format, "dtype": getattr(torch, dtype)}


def _skinny(kernel: Any) -> Ways:
    yield layers.fused_experts, _named_layer(kernel) | {"tokens": 3 * kernel.tokens // 2 + 3}
    yield layers.fused_moe, _named_layer(kernel) | {"tokens": 1}


def _single(kernel: Any) -> Ways:
    yield layers.fused_moe, _named_layer(kernel) | {"tokens": 1}
    yield layers.fused_experts, _named_layer(kernel) | {"tokens": 3, "top_k": 5}


def _router(kernel: Any) -> Ways:
    pins = {"kernel": kernel.name, "tokens": 17, "experts": 17, "h": 1032}
    yield routing.router_gemm, pins | {"dtype": torch.bfloat16}
    yield routing.router_gemm, pins | {"dtype": torch.float16, "tokens": 2, "h": 72}


def _tile(kernel: Any) -> Ways:
    pins = {"kernel": kernel.name, "tile_rows": kernel.tokens, "experts": 2}
    yield gemms.tile_gemm, pins | {"n": kernel.weight_rows + 8, "k": 320, "tiles": 3}
    yield gemms.tile_gemm, pins | {"n": 8, "k": 2368, "tiles": 4, "hostile": True}


def _fused(kernel: Any) -> Ways:
    """With H = 512, FP4's scales are as aligned as the narrow kernels need."""
    format, narrow = kernel.format, kernel.needs_hopper and kernel.tokens == 64
    pins = LAYER | {"kernel": kernel.name, "portable": not kernel.needs_hopper}
    pins |= {"h": 512, "tokens": 25} if narrow else {"tokens": 150}
    if kernel.dtype == "float8_e4m3fn":
        pins |= {"quantize": True, "interleaved": False, "i": 128}
        yield layers.fused_experts, pins | {"format": "fp8"}
        yield layers.fused_experts, pins | {"format": "fp8_channel"}
        return
    pins |= {"dtype": getattr(torch, kernel.dtype), "format": format}
    if kernel.name.startswith("gemm_gather_k"):
        pins |= {"kernel": "gathered_rows", "h": 136, "i": 72}  # forward cannot take this kernel
        yield layers.fused_experts_gradients, pins | {"format": "dense"}
        yield layers.fused_experts_gradients, pins | {"format": "transposed"}
        return
    yield layers.fused_experts, pins
    other = {"dense": "transposed", "fp8": "fp8_channel"}.get(format, format)
    yield layers.fused_moe, pins | {"format": other}


def _unregistered() -> Iterator[tuple[str, Kind, Pins]]:
    rule = {"tokens": 9, "experts": 72, "groups": 4, "top_groups": 2, "top_k": 5, "h": 72}
    rule |= {f"{name} vector": True for name in routing.VECTORS}
    small = LAYER | {"h": 96, "i": 64, "tokens": 21, "format": "dense", "bias": torch.float32}
    many, wide = small | {"kernel": "prefill"}, {"h": 8, "i": 8, "top_k": 32}
    rounding = small | {
        "format": "fp8",
        "quantize": True,
        "interleaved": True,
        "activation": "silu",
    }
    yield "selection", routing.select_experts, rule | {"hostile": True}
    yield "selection, 1,000 experts", routing.select_experts, rule | {"experts": 1000}
    yield "selection's gradient", routing.select_experts_gradients, rule
    yield "route's gradient", routing.route_gradients, rule
    yield "grouping in each block", layers.fused_moe, small | {"tokens": 5}
    yield "grouping with selection", layers.fused_moe, small | {"tokens": 11}
    yield "grouping after selection", layers.fused_moe, small | {"mapped": True}
    yield "sort", layers.fused_experts, many | {"mapped": True, "strays": 0.5}
    yield "sort, 2 sections", layers.fused_experts, many | wide | {"tokens": 130, "strays": 0.95}
    dependent = {"h": 2048, "i": 32, "experts": 128, "top_k": 8, "tokens": 40}
    yield "dependent scheduler", layers.fused_experts, many | dependent
    yield "rounding through FP8", layers.fused_experts, rounding
    yield "copied rows", layers.fused_experts_gradients, small | {"kernel": "copied_rows"}
    yield "unaligned gradients", layers.fused_experts_gradients, small | {"h": 77, "i": 51}
    yield "portable gradients", layers.fused_experts_gradients, small | {"portable": True}
    loud = small | {"loud": True, "dtype": torch.float16, "weights": torch.float32, "h": 320}
    loud |= {"on input": False, "activation": "silu"}
    for format in ("dense", "transposed", "fp8", "nvfp4"):
        yield f"overflow, {format}", layers.fused_experts, loud | {"format": format}
        yield (
            f"overflow in backward, {format}",
            layers.fused_experts_gradients,
            loud | {"format": format},
        )
    for format in ("fp8", "nvfp4", "mxfp4"):
        yield f"expanding {format}", layers.fused_experts_gradients, small | {"format": format}
    for block, k in [(None, 264), (128, 264), (24, 77), (None, 7168)]:
        yield f"FP8 by {block or k}", quantizers.quantize_fp8, {"rows": 5, "k": k, "block": block}
    nvfp4 = {"rows": 33, "k": 80, "global_scale": None}
    yield "NVFP4 quantiser", quantizers.quantize_nvfp4, nvfp4
    yield "sort, 33 sections", layers.fused_experts, many | wide | {"tokens": 4100, "strays": 0.99}


def aimed_cases() -> list[Aimed]:
    """Each kernel's first case comes before any second one, in case time runs out."""
    families = [
        ([k for k in _C.gemm_kernels() if k.fuses and k.name != PORTABLE_FP8], _fused),
        ([k for k in _C.gemm_kernels() if not (k.fuses and k.needs_hopper)], _gemm),
        (_C.single_kernels(), _single), (_C.router_kernels(), _router), (_C.tile_kernels(), _tile),
        (_C.skinny_kernels(), _skinny),
    ]  # fmt: skip
    pairs = [
        [Aimed(kernel.name, True, kind, PLAIN | pins) for kind, pins in ways(kernel)]
        for kernels, ways in families
        for kernel in kernels  # type: ignore[attr-defined]
    ]
    others = [Aimed(name, False, kind, PLAIN | pins) for name, kind, pins in _unregistered()]
    return [first for first, _ in pairs] + others + [second for _, second in pairs]
