"""The spellings that existing scripts use, as thin layers over the public API."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from . import ops
from ._autograd.no_gradient import without_gradient
from ._gemm.experts import moe_group_gemm as _moe_group_gemm
from ._linear_experts.block import linear_moe
from ._moe import fused_experts
from ._runtime.library import any_layout, require_tensor
from ._runtime.limits import is_large, require_rows, require_size
from ._runtime.support import is_supported
from ._weights import Weight

_matmul = any_layout(ops._matmul_out)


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
    shape: Any = a.shape
    sizes = given.shape
    if len(sizes) != 2 or not shape or shape[-1] != sizes[k_axis]:
        form = "[N, K]" if k_axis else "[K, N]"
        raise ValueError(
            f"{name}: shape must be {form}, to match a {list(a.shape)}; got {list(given.shape)}"
        )
    if given.dtype != a.dtype or a.dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(
            f"a and {name}: dtypes must both be BF16 or FP16; got {a.dtype} and {given.dtype}"
        )
    shape = (*shape[:-1], sizes[1 - k_axis])
    if is_large(math.prod(shape)):
        require_rows("a", a, "K")
        require_size(name, "N", shape[-1])
    out = a.new_empty(shape)
    _matmul(False, a, given, k_axis == 1, out)
    return without_gradient(out, a, given)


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
