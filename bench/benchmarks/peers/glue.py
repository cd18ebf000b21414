"""What makes a layer or a rank of a peer's experts, as an engine would."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..cases.base import Call, Padded
from ..cases.layers import Forward
from ..cases.serving import Masked, Rank
from ..weights import BF16, Weights


@dataclass
class Operands:
    """What a peer's experts multiply. `prepared` holds what lasts as long as the weights."""

    x: Tensor
    w13: Weights
    w2: Weights
    format: str
    top_k: int
    prepared: dict[str, Any]
    expert_map: Tensor | None = None

    @property
    def local_experts(self) -> int:
        return len(self.w13.data)

    @property
    def all_experts(self) -> int:
        return self.local_experts if self.expert_map is None else len(self.expert_map)

    def cached(self, key: str, prepare: Callable[[], Any]) -> Any:
        if key not in self.prepared:
            self.prepared[key] = prepare()
        return self.prepared[key]


Run = Callable[[Tensor, Tensor], Tensor]  # from the slots' weights and ids to the result
Experts = Callable[[Operands], Run | None]  # None, if the peer has no kernel for them


def operands_of(c: Forward | Rank | Masked) -> Operands:
    return Operands(c.x, c.w13, c.w2, c.format, c.model.top_k, c.layer.prepared)


def fits_router_kernel(x: Tensor, router: Tensor) -> bool:
    return len(x) <= 16 and x.dtype == BF16 and router.shape in ((256, 7168), (384, 7168))


def softmax_route(x: Tensor, router: Tensor, top_k: int) -> Call:
    """On vLLM's kernels."""
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

    if fits_router_kernel(x, router):
        from vllm._custom_ops import dsv3_router_gemm

        return lambda: fused_topk(x, dsv3_router_gemm(x, router, BF16), top_k, True)[:2]
    return lambda: fused_topk(x, F.linear(x, router), top_k, True)[:2]


def _routed(experts: Experts, operands: Operands, router: Tensor) -> Call | None:
    if (run := experts(operands)) is None:
        return None
    route = softmax_route(operands.x, router, operands.top_k)
    return lambda: run(*route())


def as_layer(experts: Experts, c: Forward) -> Call | None:
    return _routed(experts, operands_of(c), c.router) if c.model.plain else None


def as_rank(experts: Experts, c: Rank) -> Call | None:
    run = experts(replace(operands_of(c), expert_map=c.expert_map))
    return None if run is None else lambda: run(c.share, c.ids)


def _padded_mxfp4(w: Weights, parts: int, n: int, k: int) -> Weights:
    """Each of `parts` runs of rows, grown to [n, k] with zeros."""

    def pad(tensor: Tensor, columns: int, value: int) -> Tensor:
        runs = tensor.unflatten(1, (parts, -1))
        margins = (0, columns - runs.shape[3], 0, n - runs.shape[2])
        return F.pad(runs, margins, value=value).flatten(1, 2)

    return Weights(w.format, pad(w.data, k // 2, 0), pad(w.scale, k // 32, int(w.scale.max())))


def as_padded_layer(
    experts: Experts, c: Forward, hidden_multiple: int, intermediate_multiple: int
) -> Call | None:
    """With MXFP4's sizes rounded up beforehand, as engines do for gpt-oss."""
    hidden, intermediate = c.model.hidden, c.model.intermediate
    h, i = hidden + -hidden % hidden_multiple, intermediate + -intermediate % intermediate_multiple
    if not c.model.plain or c.w13.format != "mxfp4" or (h, i) == (hidden, intermediate):
        return as_layer(experts, c)

    def pad() -> dict[str, Any]:
        w13, w2 = _padded_mxfp4(c.w13, 2, i, h), _padded_mxfp4(c.w2, 1, h, i)
        return {"w13": w13, "w2": w2, "prepared": {}}

    operands, (x, router) = operands_of(c), (F.pad(t, (0, h - hidden)) for t in (c.x, c.router))
    padded = replace(operands, x=x, **operands.cached(f"padded to {h}, {i}", pad))
    call = _routed(experts, padded, router)
    return None if call is None else Padded(call, lambda result: result[:, :hidden])
