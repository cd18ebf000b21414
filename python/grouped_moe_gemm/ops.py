"""The raw operators.

Each checks every argument, writes into tensors that the caller gives and returns nothing. On the
GPU it allocates nothing. A layout that the kernels cannot read is refused, where the public
functions would copy. The operators also appear under `torch.ops.grouped_moe_gemm`.
"""

from . import _cpu
from ._library import raw_op as _raw_op

grouped_nvfp4_gemm_bf16_out = _raw_op("grouped_nvfp4_gemm_bf16_out", _cpu.grouped_nvfp4_gemm_bf16)
quantize_nvfp4_out = _raw_op("quantize_nvfp4_out", _cpu.quantize_nvfp4)

__all__ = ["grouped_nvfp4_gemm_bf16_out", "quantize_nvfp4_out"]
