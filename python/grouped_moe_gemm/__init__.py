"""Compiled Mixture-of-Experts kernels for PyTorch."""

import torch as _torch

from . import checkpoints, compat, distributed, integrations, ops
from ._activations import SiTU, SwiGLU, SwiGLUStep
from ._explain import Explanation, explain
from ._gemm.experts import moe_group_gemm
from ._gemm.grouped import grouped_mm
from ._gemm.scaled import scaled_grouped_mm
from ._gemm.tiles import grouped_nvfp4_gemm_bf16
from ._lora import LoRA
from ._masked import masked_experts
from ._module import MoE
from ._moe import fused_experts, fused_moe
from ._quantize import quantize_fp8, quantize_nvfp4, swizzle_scales
from ._routing import Routing, dsv3_router_gemm, route, select_experts
from ._runtime.support import is_supported
from ._shared import SharedExpert
from ._weights import FORMATS as _FORMATS
from ._weights import Fp8Weight, Int4Weight, Mxfp4Weight, Nvfp4Weight, concat_gate_up
from ._weights.tensor import PackedParameter as _PackedParameter

__version__ = "0.2.0"

# They hold only tensors and numbers, so `torch.load` may open them by default.
_torch.serialization.add_safe_globals(
    [
        *_FORMATS.values(),
        _PackedParameter,
        LoRA,
        MoE,
        Routing,
        SharedExpert,
        SiTU,
        SwiGLU,
        SwiGLUStep,
    ]
)

__all__ = [
    "Explanation",
    "Fp8Weight",
    "Int4Weight",
    "LoRA",
    "MoE",
    "Mxfp4Weight",
    "Nvfp4Weight",
    "Routing",
    "SharedExpert",
    "SiTU",
    "SwiGLU",
    "SwiGLUStep",
    "checkpoints",
    "compat",
    "concat_gate_up",
    "distributed",
    "dsv3_router_gemm",
    "explain",
    "fused_experts",
    "fused_moe",
    "grouped_mm",
    "grouped_nvfp4_gemm_bf16",
    "integrations",
    "is_supported",
    "masked_experts",
    "moe_group_gemm",
    "ops",
    "quantize_fp8",
    "quantize_nvfp4",
    "route",
    "scaled_grouped_mm",
    "select_experts",
    "swizzle_scales",
]
