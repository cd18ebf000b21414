"""The choices of a stress case that every aimed case fixes."""

from typing import Any

import torch

Pins = dict[str, Any]
# Nothing that would copy an argument, fill a workspace or lead away from the kernel.
PLAIN: Pins = {"workspace": "untouched", "NaN group": None, "kernel": ""} | dict.fromkeys(
    ["portable", "views", "hostile", "long", "mixed", "halves", "mapped", "crowded", "some",
     "most experts", "quantize", "uncounted", "loud", "shared", "FP8 input", "FP32 router",
     "invariant"], False,
)  # fmt: skip
LAYER: Pins = {"h": 288, "i": 160, "experts": 3, "top_k": 2, "groups": 1, "strays": 0.1, "skew": 1}
# A shared expert that joins the routed ones wherever their kernels let it.
JOINED: Pins = {"shared": "alike", "bias": None}
MASKED: Pins = {"rows": 70, "counts": [67, -5, 2**31 - 1], "count dtype": torch.int32}
