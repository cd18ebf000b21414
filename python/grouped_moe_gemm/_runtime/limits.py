"""The operators' limits on sizes, for wrappers to apply before they allocate by those sizes.

Anything else that is wrong with an argument is left for the operator to report.
"""

import math
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

_MAX_SIZE, MAX_EXPERTS, MAX_TOP_K = 1_000_000_000, 4096, 32
_SMALL = 1 << 22


def _exceeds(size: int, limit: int) -> bool:
    """Comparing a symbolic size would put a guard on it."""
    return not is_dynamo_compiling() and type(size) is int and size > limit


def is_large(elements: int) -> bool:
    """Smaller calls skip these checks: the host's time counts there, and the memory does not."""
    return not is_dynamo_compiling() and type(elements) is int and elements > _SMALL


def require_size(name: str, what: str, size: int) -> None:
    if _exceeds(size, _MAX_SIZE):
        raise ValueError(f"{name}: {what} must be at most {_MAX_SIZE}; got {size}")


def require_experts(name: str, count: int, what: str = "experts") -> None:
    if _exceeds(count, MAX_EXPERTS):
        raise ValueError(f"{name}: at most {MAX_EXPERTS} {what} are supported; got {count}")


def require_rows(name: str, tensor: Tensor, width: str) -> None:
    """For a tensor [..., width]."""
    require_size(name, "the number of rows", math.prod(tensor.shape[:-1]))
    require_size(name, width, sum(tensor.shape[-1:]))


def require_weight(name: str, weight: Any) -> None:
    shape: Any = getattr(weight, "shape", ())
    if len(shape) == 3:
        require_experts(name, shape[0])
        require_size(name, "N", shape[1])
        require_size(name, "K", shape[2])


def require_choice(source: str, experts: int, top_k: int) -> None:
    require_experts(source, experts)
    if _exceeds(top_k, MAX_TOP_K):
        raise ValueError(f"top_k: must be from 1 to {MAX_TOP_K}; got {top_k}")


def require_layer(hidden: Tensor, w13: Any, w2: Any, top_k: int, router_rows: int | None) -> None:
    """With no router, `top_k` is that of `topk_ids`."""
    require_rows("hidden", hidden, "H")
    if router_rows is not None:
        require_choice("router_weight", router_rows, top_k)
    elif _exceeds(top_k, MAX_TOP_K):
        raise ValueError(f"topk_ids: k must be from 1 to {MAX_TOP_K}; got {top_k}")
    require_weight("w13", w13)
    require_weight("w2", w2)
    require_size("hidden", "tokens times top_k", math.prod(hidden.shape[:-1]) * top_k)
