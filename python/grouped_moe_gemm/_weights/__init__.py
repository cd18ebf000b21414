"""Quantised expert weights, in the layouts of their checkpoints. GPTQ and AWQ are converted.

A format is a subclass of `QuantizedWeight` in a file of its own, and an entry of `FORMATS`.
"""

from torch import Tensor

from .base import QuantizedWeight, RawWeight, Weight, concat_gate_up, operand_of
from .fp8 import FP8_BLOCK, Fp8Weight
from .int4 import Int4Weight
from .mxfp4 import Mxfp4Weight
from .nvfp4 import Nvfp4Weight

FORMATS: dict[str, type[QuantizedWeight]] = {
    format._name: format for format in (Fp8Weight, Nvfp4Weight, Mxfp4Weight, Int4Weight)
}

for _format in FORMATS.values():
    _format.__module__ = __name__  # the path by which saved files name it


def format_of(weight: RawWeight) -> type[QuantizedWeight] | None:
    """The format that a raw op takes these checked tensors for, or None for 16-bit values."""
    return next((format for format in FORMATS.values() if format._matches(weight)), None)


def expert_values(weight: RawWeight, expert: int) -> Tensor:
    """One expert of a raw op's weight, as FP32 [N, K]."""
    if (format := format_of(weight)) is not None:
        return format._dequantize_expert(weight, expert)
    return weight[0][expert].float().contiguous()  # so that both orders are summed alike


def activation_block(weight: RawWeight) -> int | None:
    """The values of x that share a scale beside this weight, in FP8; None for a whole row."""
    return FP8_BLOCK if format_of(weight) is Fp8Weight and weight[1] is not None else None


def takes_fp8_activations(weight: object) -> bool:
    return isinstance(weight, QuantizedWeight) and weight._fp8_activations


__all__ = [
    "FORMATS",
    "Fp8Weight",
    "Int4Weight",
    "Mxfp4Weight",
    "Nvfp4Weight",
    "QuantizedWeight",
    "RawWeight",
    "Weight",
    "activation_block",
    "concat_gate_up",
    "expert_values",
    "format_of",
    "operand_of",
    "takes_fp8_activations",
]
