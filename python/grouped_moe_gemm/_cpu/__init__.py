"""The raw operators on CPU tensors, in plain PyTorch. Their arguments have been checked."""

from .experts import fused_experts, fused_moe, moe_group_gemm
from .quantize import quantize_nvfp4, round_through_fp8
from .routing import route, router_gemm, select_experts
from .tiles import grouped_nvfp4_gemm_bf16

__all__ = [
    "fused_experts",
    "fused_moe",
    "grouped_nvfp4_gemm_bf16",
    "moe_group_gemm",
    "quantize_nvfp4",
    "round_through_fp8",
    "route",
    "router_gemm",
    "select_experts",
]
