"""Small cases that between them run every kernel, for the sanitizer."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from grouped_moe_gemm import _C

from ..stress import gemms, layers, masked, routing
from ..stress.cases import Kind
from .paths import path_cases
from .pins import COMMON, FP8_TRAINING, JOINED, LAYER, LORA, MASKED, PLAIN, Pins, int4

PORTABLE_FP8 = "gemm_portable_fp8_float8_e4m3fn"  # no layer uses it
# Groups of 2, 4 and 8 bytes, and odd numbers of them, so that a row may end within a word.
INT4_VARIANTS = [
    int4(64, torch.float16, False, h=576, i=192, k=576),
    int4(128, torch.float32, True, h=384, i=128, k=384),
    int4(None, torch.bfloat16, False, h=288, i=160, k=160),
    int4(32, None, True, h=512, i=128, k=512),
    int4(32, torch.float32, True, h=288, i=160, k=288),
]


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
    if kernel.format != "dense" and dtype.itemsize == 2:
        format = "fp8_channel" if kernel.format == "fp8" and not kernel.promotes else kernel.format
        pins |= {"format": format, "dtype": dtype, "counts": sizes, "count dtype": torch.int32}
        yield gemms.moe_group_gemm, pins | {"padded": False}
        yield gemms.moe_group_gemm, pins | hostile | {"given counts": [19, -5, 2**31 - 1]}
        return
    lines = "odd" if kernel.name.startswith("gemm_elements") else "aligned"
    pins |= {"form": "m", "sizes": sizes, "orders": "rc", "lines": lines}
    hostile["ends"] = [19, -5, 2**31 - 1]
    if dtype.itemsize > 1:
        yield gemms.grouped_mm, pins | {"dtype": dtype}
        split_k = {"form": "k", "orders": "cr", "m": 72, "k": 650}
        yield gemms.grouped_mm, pins | {"dtype": dtype} | hostile | split_k
        return
    pins |= {"fast": not kernel.promotes, "blocks": kernel.unswapped}
    if kernel.unswapped:
        pins |= {"bias": None, "out_dtype": torch.bfloat16}
    yield gemms.scaled_grouped_mm, pins
    yield gemms.scaled_grouped_mm, pins | hostile | {"blocks": kernel.promotes}


def _split(kernel: Any) -> Ways:
    """The later cases' K wraps around the pipeline in each of eight blocks."""
    pins = {"kernel": kernel.name, "dtype": getattr(torch, kernel.dtype), "lines": "aligned"}
    pins |= {"form": "batch", "sizes": [1], "bias": None, "n": kernel.weight_rows + 3}
    yield gemms.grouped_mm, pins | {"orders": "rc", "m": 19, "k": 800}
    long = pins | {"orders": "cr", "m": kernel.tokens + 1, "k": 3700}
    yield from ((gemms.grouped_mm, long | {"lines": lines}) for lines in ("aligned", "odd"))


def _named_layer(kernel: Any) -> Pins:
    format, dtype = re.findall(r"_([a-z0-9]+)_(b?float16)", kernel.name)[0]
    return LAYER | {"kernel": kernel.name, "format": format, "dtype": getattr(torch, dtype)}


def _skinny(kernel: Any) -> Ways:
    yield layers.fused_experts, _named_layer(kernel) | {"tokens": 3 * kernel.tokens // 2 + 3}
    yield layers.fused_moe, _named_layer(kernel) | {"tokens": 1}


def _single(kernel: Any) -> Ways:
    yield layers.fused_moe, _named_layer(kernel) | {"tokens": 1}
    yield layers.fused_experts, _named_layer(kernel) | {"tokens": 3, "top_k": 5}
    yield layers.fused_moe, _named_layer(kernel) | JOINED | {"tokens": 2, "gate": torch.float32}


def _router(kernel: Any) -> Ways:
    pins = {"kernel": kernel.name, "tokens": 17, "experts": 17, "h": 1032}
    pins["FP32 router"] = kernel.fp32_weight
    yield routing.router_gemm, pins | {"dtype": torch.bfloat16}
    yield routing.router_gemm, pins | {"dtype": torch.float16, "tokens": 2, "h": 72}
    if kernel.name == "router_dot_fp32":  # the one that takes any K
        yield routing.router_gemm, pins | {"h": 77}


def _tile(kernel: Any) -> Ways:
    pins = {"kernel": kernel.name, "tile_rows": kernel.tokens, "experts": 2}
    yield gemms.tile_gemm, pins | {"n": kernel.weight_rows + 8, "k": 320, "tiles": 3}
    yield gemms.tile_gemm, pins | {"n": 8, "k": 2368, "tiles": 4, "hostile": True}


def _strips(kernel: Any) -> Ways:
    """FP4's scales must fill whole words. The second case's K wraps around the pipeline."""
    pins = _named_layer(kernel) | {"i": 128}
    ragged = {"nvfp4": 320, "mxfp4": 384, "int4": 352}.get(kernel.format, 304)
    yield layers.fused_experts, pins | {"h": ragged, "tokens": 9}
    yield layers.fused_moe, pins | JOINED | {"h": 2176, "tokens": 2, "invariant": True}


def _fused(kernel: Any) -> Ways:
    """With K = 512, FP4's scales are as aligned as the narrow kernels need."""
    format, narrow = kernel.format, kernel.needs_hopper and kernel.tokens == 64
    pins = LAYER | {"kernel": kernel.name, "portable": not kernel.needs_hopper}
    pins |= {"h": 512, "tokens": 25} if narrow else {"tokens": 150}
    if kernel.dtype == "float8_e4m3fn" and kernel.dequantizes:
        pins |= {"quantize": True, "format": format} | ({"group": None} if format == "int4" else {})
        yield layers.fused_experts, pins
        yield layers.fused_moe, pins | JOINED | {"gate": torch.float32, "h": 2336, "i": 32}
        yield masked.masked_experts, pins | MASKED
        return
    if kernel.dtype == "float8_e4m3fn":
        pins |= {"quantize": True, "interleaved": False, "i": 128}
        yield layers.fused_experts, pins | {"format": "fp8"}
        yield layers.fused_experts, pins | {"format": "fp8_channel"}
        yield layers.fused_experts, pins | JOINED | {"format": "fp8", "FP8 input": True}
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
    yield layers.fused_experts, pins | JOINED | {"gate": torch.float32, "i": 512 if narrow else 160}
    yield masked.masked_experts, pins | MASKED
    if kernel.needs_hopper and re.search("int4|nvfp4.*(144x256|ragged)", kernel.name):
        odd_rows = {"h": 1040, "i": 48} | ({"group": None} if format == "int4" else {})
        yield layers.fused_experts, pins | odd_rows
    if narrow and re.search("int4|mxfp4|ragged", kernel.name):
        straddling = {"h": 2080, "i": 32} | ({"group": 32} if format == "int4" else {})
        yield layers.fused_experts, pins | straddling


def _backward(kernel: Any) -> Ways:
    """A forward call refuses these. The second case's K wraps around the pipeline."""
    kind, pins = layers.fused_experts_gradients, LAYER | {"backward kernel": kernel.name}
    if not kernel.fuses:
        pins |= FP8_TRAINING | {"dtype": torch.bfloat16}
        yield kind, pins | {"tokens": 150}
        yield kind, pins | {"tokens": 700, "experts": 1, "h": 72, "i": 40, "FP32 weights": True}
        return
    pins |= {"format": kernel.format, "dtype": getattr(torch, kernel.dtype)}
    yield kind, pins | COMMON | {"tokens": 3 * kernel.tokens // 2 + 30}
    other = {"format": "fp8_channel"} if kernel.format == "fp8" else {}
    yield kind, pins | other | {"tokens": 9, "h": 1184, "i": 32, "bias": torch.float32}
    # With adapters, FP16's backward pass makes a forward call. The planner has no other choice.
    yield kind, pins | COMMON | LORA | {"tokens": 40, "backward kernel": ""}


def _has_plain_form(kernel: Any) -> bool:
    """Hopper's fused kernels, and any for MXFP4 by FP16, serve layers alone."""
    return not (kernel.fuses and kernel.needs_hopper) and "mxfp4_float16" not in kernel.name


def _with_variants(kernel: Any, ways: Ways) -> Ways:
    """An INT4 kernel's first case comes again for each variant that it takes."""
    kind, pins = next(ways)
    yield from [(kind, pins), *ways]
    if "int4" in kernel.name:
        # Narrow tiles have 16 bytes for the groups of 256 values, and FP8 needs groups of 128.
        narrow = kernel.name.startswith("gemm_gather") and kernel.tokens == 64
        refused = (32, 64) if "float8" in kernel.name else (32,) if narrow else ()
        yield from ((kind, pins | v) for v in INT4_VARIANTS if v["group"] not in refused)


def aimed_cases() -> list[Aimed]:
    """Each kernel's first case comes before any second one, in case time runs out."""
    tiled = [k for k in _C.gemm_kernels() if not k.takes_strips and not k.serves_backward_only]
    families = [
        ([k for k in tiled if k.fuses and k.name != PORTABLE_FP8], _fused),
        ([k for k in _C.gemm_kernels() if k.takes_strips], _strips),
        ([k for k in _C.gemm_kernels() if k.serves_backward_only], _backward),
        ([k for k in tiled if _has_plain_form(k) and not k.splits_k], _gemm),
        ([k for k in tiled if k.splits_k], _split),
        (_C.single_kernels(), _single), (_C.router_kernels(), _router), (_C.tile_kernels(), _tile),
        (_C.skinny_kernels(), _skinny),
    ]  # fmt: skip
    by_kernel = [
        [
            Aimed(kernel.name, True, kind, PLAIN | pins)
            for kind, pins in _with_variants(kernel, ways(kernel))
        ]
        for kernels, ways in families
        for kernel in kernels  # type: ignore[attr-defined]
    ]
    others = [Aimed(name, False, kind, PLAIN | pins) for name, kind, pins in path_cases()]
    later = [case for _, *rest in by_kernel for case in rest]
    return [first for first, *_ in by_kernel] + others + later
