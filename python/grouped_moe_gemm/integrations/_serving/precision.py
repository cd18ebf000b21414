"""Whether a layer's activations are rounded to FP8."""

import os
from typing import Any

from .eligibility import NO, YES, require
from .int4 import Int4Layout
from .layouts import Fp8Layout, Layout, Mxfp4Layout

W4A8 = "GMG_SERVE_W4A8"


def quantize_activations(layout: Layout, config: Any, chosen: bool | None) -> bool | None:
    """Our option, for a layer of the engine's quantisation `config`. It may raise `Unsupported`.

    For 4-bit weights our variable decides, or what was `chosen` in the engine, or the checkpoint.
    """
    if isinstance(layout, Fp8Layout):
        return None  # each FP8 method that we know is for checkpoints that quantise activations
    if not isinstance(layout, Int4Layout | Mxfp4Layout):
        return False
    if value := os.environ.get(W4A8, "").strip().lower():
        require(value in YES + NO, f"{W4A8} must be 0 or 1, and is {value!r}")
        return value in YES
    return _asks_for_fp8(config) if chosen is None else chosen


def _asks_for_fp8(config: Any) -> bool:
    """Only compressed-tensors describes activations. All its 4-bit weights must agree."""
    inputs = [
        scheme.get("input_activations")
        for scheme in getattr(config, "target_scheme_map", {}).values()
        if getattr(scheme.get("weights"), "num_bits", None) == 4
    ]
    return {one and (one.type == "float", one.num_bits) for one in inputs} == {(True, 8)}


def noted(outcome: str, quantizes: bool | None) -> str:
    """For the log."""
    return f"{outcome} [W4A8]" if quantizes else outcome
