"""vLLM's router kernels, its CUTLASS GEMM, and its Triton experts with their tuning files."""

from functools import partial

import torch
from torch import Tensor

from ..cases.base import Call, Forms
from ..cases.layers import Routed
from ..cases.products import Gemm, RouterGemm
from ..cases.serving import Block
from ..weights import BF16
from .glue import Operands, Run, as_layer, as_rank, fits_router_kernel, softmax_route
from .with_deepgemm import shared_alone


def router(c: RouterGemm) -> Call | None:
    """The kernel that sgl-kernel also ships as dsv3_router_gemm."""
    if not fits_router_kernel(c.x, c.w):
        return None
    from vllm._custom_ops import dsv3_router_gemm

    return lambda: dsv3_router_gemm(c.x, c.w, c.out_dtype)


def route(c: Routed) -> Call | None:
    return softmax_route(c.x, c.router, c.model.top_k) if c.model.plain else None


def gemm(c: Gemm) -> Call | None:
    """On Hopper it takes no block scales."""
    if c.variant != "fp8-row":
        return None
    from vllm._custom_ops import cutlass_moe_mm

    groups, n, k = c.w.shape
    sizes = torch.stack([c.counts, *(torch.full_like(c.counts, size) for size in (n, k))], 1)
    strides = [torch.full((groups,), size) for size in (k, k, n)]
    starts, out = (c.offs - c.counts).long(), torch.empty(len(c.a), n, dtype=BF16)
    operands = c.a, c.w.data, c.a_scale[:, None], c.w.scale

    def call() -> Tensor:
        cutlass_moe_mm(out, *operands, starts, sizes, *strides, True, True)
        return out

    return call


def _experts(o: Operands) -> Run | None:
    if o.format not in ("bf16", "fp16", "fp8"):
        return None
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    quant = None
    if o.format == "fp8":
        quant = fp8_w8a8_moe_quant_config(o.w13.scale, o.w2.scale, block_shape=[128, 128])
    return partial(
        fused_experts, o.x, o.w13.data, o.w2.data,
        global_num_experts=o.all_experts, expert_map=o.expert_map, quant_config=quant,
    )  # fmt: skip


layer, rank = partial(as_layer, _experts), partial(as_rank, _experts)


def block(c: Block) -> Forms:
    from .shared_expert import both_ways

    return both_ways(_experts, shared_alone, c)
