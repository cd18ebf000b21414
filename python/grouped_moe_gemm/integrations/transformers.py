"""Runs and trains transformers' MoE models on our kernels. It imports transformers only on use."""

from ._experts import register
from ._loading import from_pretrained
from ._quantizing import quantize_experts

__all__ = ["from_pretrained", "quantize_experts", "register"]
