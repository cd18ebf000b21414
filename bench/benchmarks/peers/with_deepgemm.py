"""DeepGEMM's GEMMs: the package of its own, or else vLLM's copy, which is how vLLM chooses."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..cases.base import Call, Forms, Padded
from ..cases.layers import Forward
from ..cases.products import Gemm
from ..cases.serving import Block, Masked, Rank
from ..weights import BF16, FP8
from . import provider
from .glue import Operands, Run, as_layer, as_rank


def gemm(c: Gemm) -> Call | None:
    if c.variant not in ("bf16", "fp8"):
        return None
    if provider("deepgemm") == "deep_gemm":
        import deep_gemm
    else:
        from vllm.third_party import deep_gemm  # type: ignore[no-redef]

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


def _fits(format: str) -> bool:
    return format == "fp8" and provider("vllm") is not None


def _experts(o: Operands, counts: SimpleNamespace | None = None) -> Run | None:
    """The FP8 GEMMs, between vLLM's permuting and quantising kernels."""
    if not _fits(o.format) or (len(o.x) < 512 and counts is None):
        return None
    from vllm.model_executor.layers.fused_moe import deep_gemm_utils as engine
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.utils.deep_gemm import m_grouped_fp8_gemm_nt_contiguous, mk_alignment_scope

    def run(share: Tensor, ids: Tensor) -> Tensor:
        x, scale = fp8_utils.per_token_group_quant_fp8(o.x, 128, use_ue8m0=False)
        x, scale, groups, back, align = engine.deepgemm_moe_permute(
            x, scale, ids, o.local_experts, o.expert_map, counts
        )
        h, y = (torch.empty(len(x), w.shape[1], dtype=BF16) for w in (o.w13, o.w2))
        with mk_alignment_scope(align):
            m_grouped_fp8_gemm_nt_contiguous((x, scale), o.w13.tensors, h, groups)
            gated = fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(h, use_ue8m0=False)
            m_grouped_fp8_gemm_nt_contiguous(gated, o.w2.tensors, y, groups)
        out = torch.empty_like(o.x)
        engine.deepgemm_unpermute_and_reduce(y, ids, share, back, o.expert_map, out)
        return out

    return run


def layer(c: Forward) -> Call | None:
    return as_layer(_experts, c)


def rank(c: Rank) -> Call | None:
    """The host knows each expert's rows, as it does after DeepEP's dispatch."""
    local = c.expert_map[c.ids]
    rows = torch.bincount(local[local >= 0], minlength=c.model.experts).int()
    counts = SimpleNamespace(expert_num_tokens=rows, expert_num_tokens_cpu=rows.cpu())
    return as_rank(partial(_experts, counts=counts), c)


def shared_alone(c: Block) -> Call | None:
    if not _fits(c.format):
        return None
    from vllm._custom_ops import silu_and_mul_per_block_quant
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.utils.deep_gemm import fp8_gemm_nt

    up, down = ((w.data[0], w.scale[0]) for w in c.shared)

    def call() -> Tensor:
        h, y = (torch.empty(len(c.x), len(data), dtype=BF16) for data, _ in (up, down))
        x = fp8_utils.per_token_group_quant_fp8(
            c.x, 128, column_major_scales=True, tma_aligned_scales=True, use_ue8m0=False
        )
        fp8_gemm_nt(x, up, h)
        if len(h) % 128 == 0:
            gated = fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(h, use_ue8m0=False)
        else:
            gated = silu_and_mul_per_block_quant(h, 128, FP8, is_scale_transposed=True)
        fp8_gemm_nt(gated, down, y)
        return y

    return call


def block(c: Block) -> Forms:
    if not _fits(c.format):
        return {}
    from .shared_expert import both_ways

    return both_ways(_experts, shared_alone, c)


def masked(c: Masked) -> Call | None:
    if not _fits(c.format):
        return None
    from vllm.model_executor.layers.fused_moe.experts import batched_deep_gemm_moe as engine
    from vllm.utils.deep_gemm import fp8_m_grouped_gemm_nt_masked as product

    h, out = (torch.empty(*c.live.shape, w.shape[1], dtype=BF16) for w in (c.w13, c.w2))

    def call() -> Tensor:
        product((c.x, c.x_scale), c.w13.tensors, h, c.counts, c.mean_rows)
        gated = engine.persistent_masked_m_silu_mul_quant(h, c.counts)
        product(gated, c.w2.tensors, out, c.counts, c.mean_rows)
        return out

    return call
