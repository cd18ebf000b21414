"""DeepGEMM's contiguous grouped GEMMs: vLLM's copy, or else the package of its own."""

from typing import Any

import torch
from torch import Tensor

from ..cases.base import Call, Padded
from ..cases.layers import Forward
from ..cases.products import Gemm
from ..weights import BF16
from . import provider
from .with_vllm import softmax_route


def gemm(c: Gemm) -> Call | None:
    if c.variant not in ("bf16", "fp8"):
        return None
    if provider("vllm"):
        from vllm.third_party import deep_gemm
    else:
        import deep_gemm  # type: ignore[no-redef]

    align = deep_gemm.get_mk_alignment_for_contiguous_layout()
    padded = (c.counts + align - 1) // align * align
    group = torch.arange(len(c.counts)).repeat_interleave(c.counts)
    row = torch.arange(len(c.a)) + (padded.cumsum(0) - padded - (c.offs - c.counts))[group]

    def pad(rows: Tensor, fill: int = 0) -> Tensor:
        wide = torch.full((int(padded.sum()), *rows.shape[1:]), fill, dtype=torch.float32)
        return wide.index_copy_(0, row, rows.float()).to(rows.dtype)

    x, groups = pad(c.a), pad(group.int(), -1)
    out = torch.empty(len(x), c.w.data.shape[1], dtype=BF16)
    operands: Any = x, c.w.data
    kernel = deep_gemm.m_grouped_bf16_gemm_nt_contiguous
    if c.fp8:
        scale = deep_gemm.get_mn_major_tma_aligned_tensor(pad(c.a_scale))
        operands = (x, scale), (c.w.data, c.w.scale)
        kernel = deep_gemm.m_grouped_fp8_gemm_nt_contiguous

    def call() -> Tensor:
        kernel(*operands, out, groups)
        return out

    return Padded(call, lambda result: result[row])


def layer(c: Forward) -> Call | None:
    """The FP8 GEMMs, between vLLM's routing, permuting and quantising kernels."""
    if not c.model.plain or c.format != "fp8" or len(c.x) < 512 or not provider("vllm"):
        return None
    from vllm.model_executor.layers.fused_moe import deep_gemm_utils as glue
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.utils.deep_gemm import m_grouped_fp8_gemm_nt_contiguous, mk_alignment_scope

    routed = softmax_route(c)

    def call() -> Tensor:
        share, ids = routed()
        x, scale = fp8_utils.per_token_group_quant_fp8(c.x, 128, use_ue8m0=False)
        x, scale, groups, back, align = glue.deepgemm_moe_permute(
            x, scale, ids, len(c.router), None, None
        )
        h, y = (torch.empty(len(x), w.data.shape[1], dtype=BF16) for w in (c.w13, c.w2))
        with mk_alignment_scope(align):
            up, down = (c.w13.data, c.w13.scale), (c.w2.data, c.w2.scale)
            m_grouped_fp8_gemm_nt_contiguous((x, scale), up, h, groups)
            gated = fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(h, use_ue8m0=False)
            m_grouped_fp8_gemm_nt_contiguous(gated, down, y, groups)
        out = torch.empty_like(c.x)
        glue.deepgemm_unpermute_and_reduce(y, ids, share, back, None, out)
        return out

    return call
