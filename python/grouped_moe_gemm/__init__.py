"""Compiled Mixture-of-Experts kernels for PyTorch."""

from . import ops
from ._quantize import quantize_nvfp4, swizzle_scales
from ._tiles import grouped_nvfp4_gemm_bf16

__version__ = "0.1.0"

__all__ = [
    "grouped_nvfp4_gemm_bf16",
    "ops",
    "quantize_nvfp4",
    "swizzle_scales",
]
