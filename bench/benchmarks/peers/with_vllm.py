"""vLLM's router kernels, and its Triton experts with the tuning files that it ships."""

import torch.nn.functional as F
from torch import Tensor

from ..cases.base import Call
from ..cases.layers import Forward, Routed
from ..cases.products import RouterGemm
from ..weights import BF16


def _fits_router_kernel(x: Tensor, w: Tensor) -> bool:
    return len(x) <= 16 and x.dtype == BF16 and w.shape in ((256, 7168), (384, 7168))


def router(c: RouterGemm) -> Call | None:
    """The kernel that sgl-kernel also ships as dsv3_router_gemm."""
    if not _fits_router_kernel(c.x, c.w):
        return None
    from vllm._custom_ops import dsv3_router_gemm

    return lambda: dsv3_router_gemm(c.x, c.w, c.out_dtype)


def softmax_route(c: Routed) -> Call:
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

    top_k = c.model.top_k
    if _fits_router_kernel(c.x, c.router):
        from vllm._custom_ops import dsv3_router_gemm

        return lambda: fused_topk(c.x, dsv3_router_gemm(c.x, c.router, BF16), top_k, True)[:2]
    return lambda: fused_topk(c.x, F.linear(c.x, c.router), top_k, True)[:2]


def route(c: Routed) -> Call | None:
    return softmax_route(c) if c.model.plain else None


def layer(c: Forward) -> Call | None:
    if not c.model.plain or c.format not in ("bf16", "fp16", "fp8"):
        return None
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    routed, quant = softmax_route(c), None
    if c.format == "fp8":
        quant = fp8_w8a8_moe_quant_config(c.w13.scale, c.w2.scale, block_shape=[128, 128])
    return lambda: fused_experts(c.x, c.w13.data, c.w2.data, *routed(), quant_config=quant)
