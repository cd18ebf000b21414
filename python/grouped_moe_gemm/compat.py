"""The spellings that existing scripts use, as thin layers over the public API."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ._gemm.experts import moe_group_gemm as _moe_group_gemm
from ._linear_experts.block import linear_moe
from ._moe import fused_experts
from ._runtime.library import require_tensor
from ._runtime.support import is_supported
from ._weights import Weight


def moe_decode_fused(
    hidden: Tensor, w13_sel: Weight, w2_sel: Weight, topk_weights: Tensor
) -> Tensor:
    """One token [1, H] through k experts already picked: [k, 2I, H], [k, H, I] and weights [k]."""
    if hidden.dim() != 2 or len(hidden) != 1:
        raise ValueError(f"hidden: shape must be [1, H]; got {list(hidden.shape)}")
    if w13_sel.shape[:1] != (topk_weights.numel(),):
        raise ValueError(
            f"topk_weights: must hold a weight for each expert of w13_sel, {list(w13_sel.shape)}; "
            f"got shape {list(topk_weights.shape)}"
        )
    ids = torch.arange(topk_weights.numel(), dtype=torch.int32, device=hidden.device)
    return fused_experts(hidden, w13_sel, w2_sel, topk_weights.reshape(1, -1), ids[None])


moe_decode_cutlass = moe_decode_fused


def moe_ffn_forward_grouped(
    hidden: Tensor, gate: nn.Module, experts: Any, top_k: int
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """Axolotl's entry: Mixtral's routing over experts that are separate `nn.Linear` modules.

    Each expert has `w1`, `w3` and `w2`, or `gate_proj`, `up_proj` and `down_proj`. The first call
    re-points their parameters at views of stacked buffers, with the same values, so that no call
    copies them. That happens again if they have moved.

    Returns the result, like `hidden` [..., H], and FP32 router logits [tokens, E]. For FP32 input
    it returns (None, None), which tells the caller to run its own loop.
    """
    require_tensor("hidden", hidden)
    if hidden.dtype == torch.float32:
        return None, None
    return linear_moe(hidden, gate, experts, top_k)


def available() -> bool:
    """Whether calls work on `get_backend()`."""
    return is_supported()


def moe_group_gemm(input: Tensor, weight: Weight, counts: Tensor, n: int | None = None) -> Tensor:
    """`grouped_moe_gemm.moe_group_gemm`. If given, `n` must be the weight's N."""
    if n is not None and weight.shape[1:2] != (n,):
        raise ValueError(f"n: must be N of weight [E, N, K] = {list(weight.shape)}; got {n}")
    return _moe_group_gemm(input, weight, counts)


moe_expert_gemm = group_gemm = moe_group_gemm


def _product(a: Tensor, name: str, given: Tensor, k_axis: int) -> Tensor:
    if given.dim() != 2 or a.shape[-1:] != (given.shape[k_axis],):
        form = "[N, K]" if k_axis else "[K, N]"
        raise ValueError(
            f"{name}: shape must be {form}, to match a {list(a.shape)}; got {list(given.shape)}"
        )
    if given.dtype != a.dtype or a.dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(
            f"a and {name}: dtypes must both be BF16 or FP16; got {a.dtype} and {given.dtype}"
        )
    weight = given if k_axis else given.T
    rows = a.reshape(1, math.prod(a.shape[:-1]), a.shape[-1])
    return _moe_group_gemm(rows, weight[None], None).view(*a.shape[:-1], len(weight))


def hgemm(a: Tensor, b: Tensor) -> Tensor:
    """`a` [M, K] times `b` [K, N]."""
    return _product(a, "b", b, k_axis=0)


def linear(a: Tensor, weight: Tensor) -> Tensor:
    """`a` [M, K] times `weight` [N, K] transposed."""
    return _product(a, "weight", weight, k_axis=1)


def get_backend() -> str:
    """The back end that serves this machine: "cuda" for the compiled kernels, else "cpu"."""
    return "cuda" if torch.cuda.is_available() else "cpu"


__all__ = [
    "available",
    "get_backend",
    "group_gemm",
    "hgemm",
    "linear",
    "moe_decode_cutlass",
    "moe_decode_fused",
    "moe_expert_gemm",
    "moe_ffn_forward_grouped",
    "moe_group_gemm",
]
