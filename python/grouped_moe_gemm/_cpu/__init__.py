"""The raw operators on CPU tensors, in plain PyTorch. Their arguments have been checked."""

from .quantize import quantize_nvfp4
from .tiles import grouped_nvfp4_gemm_bf16

__all__ = ["grouped_nvfp4_gemm_bf16", "quantize_nvfp4"]
