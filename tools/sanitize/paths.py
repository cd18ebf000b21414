"""Aimed cases for the kernels that have no rival and so no name to force, and for each path."""

from collections.abc import Iterator
from itertools import product

import torch
from weight_cases import DTYPES

from grouped_moe_gemm._runtime.support import has_hopper_kernels

from ..stress import gemms, layers, masked, quantizers, routing
from ..stress.cases import Kind
from .pins import COMMON, FP8_TRAINING, JOINED, LAYER, LORA, MASKED, Pins, int4

Cases = Iterator[tuple[str, Kind, Pins]]
SMALL = LAYER | {"h": 96, "i": 64, "tokens": 21, "format": "dense", "bias": torch.float32}
LOUD: Pins = {"loud": True, "dtype": torch.float16, "weights": torch.float32, "h": 320}
LOUD |= {"on input": False, "activation": "silu"}
EXPANDED = SMALL | {"kernel": "expanded"}
BY_FP8: Pins = {"format": "fp8", "quantize": True, "interleaved": False, "h": 288, "i": 128}
INT4_BY_FP8: Pins = {"format": "int4", "group": None, "quantize": True, "h": 288, "i": 96}
# Rows of 36 and 20 bytes, which prefill does not take.
RAGGED_INT4 = int4(None, None, False, h=72, i=40, k=72)
APART: Pins = {"shared": "other", "shared format": "nvfp4", "shared w2 format": "dense"}
APART |= {"shared width": 40}
PATHS: dict[str, Pins] = {
    "one token": {"tokens": 1},
    "single kernel": {"tokens": 3, "format": "nvfp4", "h": 320},
    "routing in each block": {"tokens": 5},
    "decode": {"kernel": "decode"},
    "decode, rounding through FP8": BY_FP8 | {"kernel": "decode"},
    "portable decode": {"kernel": "decode", "portable": True},
    "prefill": {"kernel": "prefill"},
    "prefill, quantised": {"kernel": "prefill", "format": "mxfp4"},
    "prefill by FP8": BY_FP8 | {"kernel": "prefill"},
    "prefill, INT4 by FP8": INT4_BY_FP8 | {"kernel": "prefill"},
    "portable prefill": {"kernel": "prefill", "portable": True},
}
UNALIGNED: Pins = {"h": 77, "i": 51, "shared format": "dense"}
# As on one rank of many, where the map sends most slots elsewhere.
FEW_LIVE: Pins = {"kernel": "prefill", "top_k": 8, "mapped": True, "map": torch.int32, "named": 24}
FEW_LIVE |= {"expert_map": [2, 0, 1, *[-1] * 21]}


def _steps() -> Cases:
    rule = {"tokens": 9, "experts": 72, "groups": 4, "top_groups": 2, "top_k": 5, "h": 72}
    rule |= {f"{name} vector": True for name in routing.VECTORS}
    many, wide = SMALL | {"kernel": "prefill"}, {"h": 8, "i": 8, "top_k": 32}
    rounding = SMALL | {
        "format": "fp8",
        "quantize": True,
        "interleaved": True,
        "activation": "silu",
    }
    yield "selection", routing.select_experts, rule | {"hostile": True}
    yield "selection, 1,000 experts", routing.select_experts, rule | {"experts": 1000}
    yield "selection's gradient", routing.select_experts_gradients, rule
    yield "route's gradient", routing.route_gradients, rule
    yield "grouping in each block", layers.fused_moe, SMALL | {"tokens": 5}
    yield "grouping with selection", layers.fused_moe, SMALL | {"tokens": 11}
    yield "grouping after selection", layers.fused_moe, SMALL | {"mapped": True}
    yield "sort", layers.fused_experts, many | {"mapped": True, "strays": 0.5}
    yield "few live slots", layers.fused_experts, SMALL | FEW_LIVE
    yield "sort, 2 sections", layers.fused_experts, many | wide | {"tokens": 130, "strays": 0.95}
    dependent = {"h": 2048, "i": 32, "experts": 128, "top_k": 8, "tokens": 40}
    yield "dependent scheduler", layers.fused_experts, many | dependent
    striped = SMALL | {"kernel": "striped", "h": 1344}
    for format in ("dense", "fp8", "nvfp4"):
        yield f"stripes, {format}", layers.fused_experts, striped | {"format": format}
    yield "stripes, shared expert", layers.fused_moe, striped | JOINED | {"gate": torch.float32}
    split = SMALL | {"kernel": "split_k", "h": 96, "i": 832, "bias": None}
    for format in ("fp8", "nvfp4"):
        yield f"K in parts, {format}", layers.fused_experts, split | {"format": format}
    by_rows = INT4_BY_FP8 | {"kernel": "prefill", "i": 2048}
    yield "quantising beside gate and up", layers.fused_experts, SMALL | by_rows
    yield "rounding through FP8", layers.fused_experts, rounding
    yield "copied rows", layers.fused_experts_gradients, SMALL | {"kernel": "copied_rows"}
    yield "unaligned gradients", layers.fused_experts_gradients, SMALL | {"h": 77, "i": 51}
    yield "portable gradients", layers.fused_experts_gradients, SMALL | {"portable": True}
    loud = SMALL | LOUD
    for format in ("dense", "transposed", "fp8", "nvfp4", "int4"):
        yield f"overflow, {format}", layers.fused_experts, loud | {"format": format}
        yield (
            f"overflow in backward, {format}",
            layers.fused_experts_gradients,
            loud | {"format": format},
        )
    for format in ("fp8", "nvfp4", "mxfp4", "int4"):
        yield f"expanding {format}", layers.fused_experts_gradients, EXPANDED | {"format": format}
    for block, k in [(None, 264), (128, 264), (24, 77), (None, 7168)]:
        yield f"FP8 by {block or k}", quantizers.quantize_fp8, {"rows": 5, "k": k, "block": block}
    nvfp4 = {"rows": 33, "k": 80, "global_scale": None}
    yield "NVFP4 quantiser", quantizers.quantize_nvfp4, nvfp4
    yield "sort, 33 sections", layers.fused_experts, many | wide | {"tokens": 4100, "strays": 0.99}


def _shared() -> Cases:
    kinds = {"like the others": JOINED, "apart": APART}
    for (path, pins), (kind, shared) in product(PATHS.items(), kinds.items()):
        both = SMALL | pins | shared
        yield f"shared expert {kind}, {path}", layers.fused_moe, both | {"gate": torch.float32}
        yield (
            f"shared expert {kind} with no gate, {path}",
            layers.fused_experts,
            both | {"gate": None},
        )
    for kind, shared in kinds.items():
        gated = SMALL | shared | {"gate": torch.float16, "dtype": torch.float16}
        yield f"shared expert {kind}, unaligned", layers.fused_experts, gated | UNALIGNED
        yield f"shared expert {kind}, few live slots", layers.fused_experts, gated | FEW_LIVE
        for path in ("decode", "prefill"):
            pins = gated | {"kernel": path}
            yield f"shared expert {kind}, overflow in {path}", layers.fused_experts, pins | LOUD
            yield f"shared expert {kind}, training by {path}", layers.fused_experts_gradients, pins


def _fp8_input() -> Cases:
    plain = SMALL | {"FP8 input": True, "scales": "blocks", "scattered": True, "h": 288}
    for path, pins in PATHS.items():
        yield f"FP8 input, {path}", layers.fused_experts, plain | pins
    gated = plain | JOINED | {"gate": torch.float32, "kernel": "prefill"}
    yield "FP8 input, by rows", layers.fused_experts, gated | BY_FP8 | {"scales": "rows"}
    yield "FP8 input, unaligned", layers.fused_experts, plain | UNALIGNED
    yield "FP8 input, overflow", layers.fused_experts, gated | LOUD


def _masked() -> Cases:
    plain = SMALL | MASKED
    ways: dict[str, Pins] = {
        "dense": {},
        "quantised": {"format": "nvfp4", "h": 176},
        "by FP8": BY_FP8,
        "by FP8 with row scales": BY_FP8 | {"format": "fp8_channel"},
        "INT4 by FP8": INT4_BY_FP8,
        "ragged INT4": RAGGED_INT4,
        "rounding through FP8": BY_FP8 | {"interleaved": True, "activation": "silu"},
        "portable": {"portable": True},
        "unaligned": UNALIGNED,
        "unaligned, rounding through FP8": BY_FP8 | UNALIGNED,
        "overflow": LOUD,
    }
    for way, pins in ways.items():
        yield f"masked, {way}", masked.masked_experts, plain | pins
        yield f"masked FP8 input, {way}", masked.masked_experts, plain | pins | {"FP8 input": True}


def _options() -> Cases:
    for format in ("fp8", "nvfp4"):
        halves = SMALL | {"format": format, "h": 176, "i": 80, "tokens": 150}
        yield f"{format} with K an odd multiple of 16", layers.fused_experts, halves
    for activation, path in product(("gelu", "situ", "gelu_no_mul"), ("decode", "prefill")):
        pins = SMALL | {"activation": activation, "kernel": path}
        yield f"{activation} by {path}", layers.fused_experts_gradients, pins
    invariant = SMALL | JOINED | {"invariant": True, "FP32 router": True}
    yield "batch invariance", layers.fused_moe, invariant
    yield "batch invariance, unaligned", layers.fused_moe, invariant | UNALIGNED
    router = {"FP32 router": True, "tokens": 9, "experts": 21, "h": 72}
    yield "FP32 router's gradient", routing.route_gradients, router


def _four_bits() -> Cases:
    for path, pins in PATHS.items():
        if "format" not in pins and "prefill" not in path:
            yield f"ragged INT4, {path}", layers.fused_experts, SMALL | pins | RAGGED_INT4
    for tokens, kernel in [(1, ""), (1, "decode"), (21, "decode"), (150, "")]:
        pins = SMALL | int4(None, None, False, h=176, i=80) | {"tokens": tokens, "kernel": kernel}
        yield "INT4 with K an odd multiple of 16", layers.fused_experts, pins
    widest = int4(32, torch.float32, True)
    for name, variant in {"ragged INT4": RAGGED_INT4, "INT4 with zero points": widest}.items():
        yield f"expanding {name}", layers.fused_experts_gradients, EXPANDED | variant
        yield f"overflow, {name}", layers.fused_experts, SMALL | LOUD | variant
    gemm = RAGGED_INT4 | {"counts": [40, 0, 5], "n": 73}
    yield "ragged INT4, group GEMM", gemms.moe_group_gemm, gemm
    for format in ("mxfp4", "int4"):
        pins = {"format": format, "quantize": True, "kernel": "prefill"}
        yield f"overflow, {format} by FP8", layers.fused_experts, SMALL | LOUD | pins
        yield f"training, {format} by FP8", layers.fused_experts_gradients, SMALL | pins
        pins = {"format": format, "quantize": True, "counts": [40, 0, 5], "n": 72, "k": 96}
        yield f"{format} group GEMM, rounding through FP8", gemms.moe_group_gemm, pins


def _adapters() -> Cases:
    """The kernels have forms for ranks up to 16, for higher ones, and for unaligned rows."""
    step, plain = layers.fused_experts_gradients, SMALL | LORA
    forms: dict[str, Pins] = {
        "rank 16": COMMON,
        "rank 40": {"ranks": (40, 24), "tokens": 150, "FP32 adapters": True},
        "unaligned": UNALIGNED | {"ranks": (8, 24)},
    }
    for (form, pins), dtype in product(forms.items(), DTYPES):
        yield f"lora, {form}, {dtype}", step, plain | pins | {"dtype": dtype}
    ways: dict[str, Pins] = {
        "rank 256": {"ranks": (256, 256)},
        "w13 alone": {"ranks": (8, 0)},
        "w2 alone": {"ranks": (0, 8)},
        "unfused": {"kernel": "unfused"},
        "unfused NVFP4": {"kernel": "unfused", "format": "nvfp4"},
        "expanded": {"kernel": "expanded", "format": "mxfp4"},
        "portable": {"portable": True, "format": "int4"},
        "shared expert": JOINED | {"gate": torch.float32},
        "overflow": LOUD,
        "overflow, unfused": LOUD | {"kernel": "unfused", "format": "nvfp4"},
    }
    for way, pins in ways.items():
        yield f"lora, {way}", step, plain | pins
    yield "lora, overflow in the forward pass", layers.fused_experts, plain | LOUD
    for format, tokens in product(
        ("dense", "transposed", "fp8", "nvfp4", "mxfp4", "int4"), (1, 150)
    ):
        pins = plain | {"format": format, "tokens": tokens, "h": 512, "i": 128}
        yield f"lora on {format}, T={tokens}", layers.fused_moe, pins


def _fp8_training() -> Cases:
    if not has_hopper_kernels(torch.device("cpu")):
        return
    step = layers.fused_experts_gradients
    plain = SMALL | FP8_TRAINING | {"tokens": 230, "h": 272, "i": 128, "dtype": torch.bfloat16}
    forms: dict[str, Pins] = {"aligned": {}, "unaligned": UNALIGNED}
    for (form, pins), dtype in product(forms.items(), DTYPES):
        yield f"fp8_training, {form}, {dtype}", step, plain | pins | {"dtype": dtype}
    ways: dict[str, Pins] = {
        "SiLU in the quantiser": COMMON,
        "unfused": COMMON | {"kernel": "unfused"},
        "FP32 weights by columns": COMMON | {"format": "transposed", "FP32 weights": True},
        "one token": COMMON | {"tokens": 1, "strays": 0},
        "few live slots": COMMON | FEW_LIVE | {"tokens": 21},
        "shared expert": COMMON | JOINED | {"gate": torch.float32},
    }
    for way, pins in ways.items():
        yield f"fp8_training, {way}", step, plain | pins


def _fp32_sums() -> Cases:
    gemm: Pins = {"accumulate": True, "sizes": [70, 0, 19], "spare": 3, "m": 72, "n": 136, "k": 96}
    gemm |= {"dtype": torch.bfloat16, "orders": "rc", "lines": "aligned", "out_dtype": None}
    wide: Pins = {"out_dtype": torch.float32}
    by_rows, by_k = gemm | {"form": "m", "m": 92}, gemm | {"form": "k", "k": 92, "orders": "cr"}
    ways: dict[str, Pins] = {
        "16 bits": by_rows,
        "FP32": by_rows | wide,
        "split K": by_k | wide,
        "unaligned": by_rows | wide | {"lines": "odd", "n": 77},
        "portable": by_k | {"portable": True},
        "FP32 operands": by_rows | {"dtype": torch.float32},
    }
    for way, pins in ways.items():
        yield f"accumulate, {way}", gemms.grouped_mm, pins
    autocast = SMALL | {"autocast": True}
    yield "autocast", layers.fused_experts_gradients, autocast
    yield "autocast, overflow", layers.fused_experts_gradients, autocast | LOUD


def path_cases() -> Cases:
    for cases in (
        _steps,
        _shared,
        _fp8_input,
        _masked,
        _options,
        _four_bits,
        _adapters,
        _fp8_training,
        _fp32_sums,
    ):
        yield from cases()
