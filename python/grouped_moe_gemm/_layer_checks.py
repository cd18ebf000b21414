"""What the layer's wrappers check and allocate before its raw ops run."""

import math
from typing import Any

import torch
from torch import Tensor

from . import ops
from ._autograd.function import sample
from ._gemm.grouped import require_out_dtype
from ._runtime.arguments import LORA, lora_ranks
from ._runtime.library import _operator, check_but_layouts, require_tensor
from ._runtime.limits import is_large, require_layer
from ._shared import require_shared_limits, shared_width
from ._weights import Weight, operand_of

_validate_experts = _operator("_validate_fused_experts_out")
_validate_moe = _operator("_validate_fused_moe_out")
for _op in (_validate_experts, _validate_moe):  # one sample has the shapes of all
    torch.library.register_vmap(_op, lambda _, axes, *a, op=_op: (op(*sample(a, axes, 0)), None))


def require_limits(
    hidden: Tensor,
    w13: Weight,
    w2: Weight,
    block: tuple[Any, ...],
    choice: Tensor,
    top_k: int | None = None,
) -> None:
    """`choice` is `topk_ids`, or with `top_k` the router's weight."""
    if isinstance(hidden, Tensor) and isinstance(choice, Tensor):
        router_rows = None if top_k is None else sum(choice.shape[:1])
        top_k = sum(choice.shape[-1:]) if top_k is None else top_k
        require_layer(hidden, w13, w2, top_k, router_rows)
        require_shared_limits(hidden, block, top_k)


def new_workspace(
    hidden: Tensor,
    w13: Weight,
    w2: Weight,
    top_k: int,
    router_rows: int | None,
    block: tuple[Any, ...],
) -> Tensor:
    require_tensor("hidden", hidden)
    # Sizes of the wrong rank count as 0 here, and reach the operator's checks.
    *leading, width = hidden.shape or (0,)
    experts = 0 if router_rows is None else router_rows
    rank = max(lora_ranks(block[LORA])) if block else 0
    size = ops.moe_workspace_bytes(
        math.prod(leading), top_k, width, sum(w2.shape[2:3]), experts, shared_width(block), rank
    )
    if is_large(size):  # as it is wherever the result is large
        require_layer(hidden, w13, w2, top_k, router_rows)
        require_shared_limits(hidden, block, top_k)
    return hidden.new_empty(size, dtype=torch.uint8)


def new_result(hidden: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    require_tensor("hidden", hidden)
    return torch.empty_like(hidden, dtype=dtype, memory_format=torch.contiguous_format)


def result_dtype(
    hidden: Tensor, hidden_scale: Tensor | None, out_dtype: torch.dtype | None, out: Tensor | None
) -> torch.dtype:
    """Also the type that the layer computes in."""
    require_tensor("hidden", hidden)
    if out is not None and out_dtype is not None:
        require_out_dtype(out, out_dtype)
    if hidden_scale is not None:
        require_tensor("hidden_scale", hidden_scale)
        if out_dtype not in (None, torch.bfloat16, torch.float16):
            raise ValueError(f"out_dtype: must be torch.bfloat16 or torch.float16; got {out_dtype}")
        return out_dtype or torch.bfloat16
    if out_dtype not in (None, hidden.dtype) and hidden.dtype is not torch.float8_e4m3fn:
        raise ValueError(f"out_dtype: must be hidden's, {hidden.dtype}; got {out_dtype}")
    return hidden.dtype


def check_moe(
    hidden: Tensor,
    router_weight: Tensor,
    w13: Weight,
    w2: Weight,
    rule: tuple[Any, ...],
    options: tuple[Any, ...],
    workspace: Tensor | None,
    block: tuple[Any, ...],
    out: Tensor | None = None,
) -> None:
    """A whole call's checks, for one in steps, whose later checks would follow a launch."""
    if torch.compiler.is_compiling():
        return
    require_limits(hidden, w13, w2, block, router_weight, rule[0])
    out = new_result(hidden) if out is None else out
    require_tensor("router_weight", router_weight)
    weights = *operand_of("w13", w13), *operand_of("w2", w2)
    check_but_layouts(
        _validate_moe, hidden, router_weight, *weights, *rule, *options, workspace, out, *block
    )


def check_experts(
    hidden: Tensor,
    w13: Weight,
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    options: tuple[Any, ...],
    workspace: Tensor | None,
    out: Tensor | None,
    block: tuple[Any, ...],
) -> None:
    """As `check_moe`."""
    if not torch.compiler.is_compiling():
        weights = *operand_of("w13", w13), *operand_of("w2", w2)
        rest = *options, workspace, new_result(hidden) if out is None else out, *block
        check_but_layouts(_validate_experts, hidden, *weights, topk_weights, topk_ids, *rest)
