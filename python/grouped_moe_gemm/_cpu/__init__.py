"""The raw operators on CPU tensors, in plain PyTorch. Their arguments have been checked."""

from .experts import (
    fused_experts,
    fused_experts_saving,
    fused_moe,
    masked_experts,
    matmul,
    moe_group_gemm,
    moe_group_gemm_fp8,
)
from .gradients import fused_experts_backward, select_experts_backward
from .grouped import grouped_mm, scaled_grouped_mm
from .quantize import quantize_blocks, quantize_fp8, quantize_nvfp4, round_through_fp8
from .routing import route, router_gemm, select_experts
from .tiles import grouped_nvfp4_gemm_bf16

__all__ = [
    "fused_experts",
    "fused_experts_backward",
    "fused_experts_saving",
    "fused_moe",
    "grouped_mm",
    "grouped_nvfp4_gemm_bf16",
    "masked_experts",
    "matmul",
    "moe_group_gemm",
    "moe_group_gemm_fp8",
    "quantize_blocks",
    "quantize_fp8",
    "quantize_nvfp4",
    "round_through_fp8",
    "route",
    "router_gemm",
    "scaled_grouped_mm",
    "select_experts",
    "select_experts_backward",
]
