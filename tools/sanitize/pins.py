"""The choices of a stress case that every aimed case fixes."""

from typing import Any

import torch

Pins = dict[str, Any]
# Nothing that would copy an argument, fill a workspace or lead away from the kernel.
PLAIN: Pins = {"workspace": "untouched", "NaN group": None, "kernel": ""} | dict.fromkeys(
    ["portable", "views", "hostile", "long", "mixed", "halves", "mapped", "crowded", "some",
     "most experts", "quantize", "uncounted", "loud", "shared", "FP8 input", "FP32 router",
     "invariant", "zero points", "lora", "FP8 training", "autocast", "accumulate"], False,
) | {"group": 32, "scale dtype": None}  # fmt: skip
LAYER: Pins = {"h": 288, "i": 160, "experts": 3, "top_k": 2, "groups": 1, "strays": 0.1, "skew": 1}
# A shared expert that joins the routed ones wherever their kernels let it.
JOINED: Pins = {"shared": "alike", "bias": None}
MASKED: Pins = {"rows": 70, "counts": [67, -5, 2**31 - 1], "count dtype": torch.int32}
LORA: Pins = {"lora": True, "ranks": (16, 8), "FP32 adapters": False}
FP8_TRAINING: Pins = {"FP8 training": True, "format": "dense", "FP32 weights": False}
# The layer whose activation's gradient needs no kernel of its own.
COMMON: Pins = {"activation": "silu", "interleaved": False, "on input": False, "bias": None}


def int4(group: int | None, scale_dtype: torch.dtype | None, zero_points: bool, **k: int) -> Pins:
    """A variant, and values of K that suit it."""
    variant = {"group": group, "scale dtype": scale_dtype, "zero points": zero_points}
    return {"format": "int4"} | variant | k
