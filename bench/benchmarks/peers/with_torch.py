"""torch's own operators, with no wait for the device."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cases.base import Call
from ..cases.layers import Forward, Routed
from ..cases.products import Gemm, Hgemm, RouterGemm, Tiles
from ..cases.training import Adapted
from ..weights import BF16, Weights

_Product = Callable[[Tensor, Tensor], Tensor]  # of rows that are sorted by expert, and their ends


def routed(c: Routed) -> tuple[Tensor, Tensor]:
    if not c.model.plain:  # saturated scores need FP32 logits
        return c.routing.select(F.linear(c.x.float(), c.router.float()))
    top, ids = F.linear(c.x, c.router).float().topk(c.model.top_k)
    return top.softmax(-1), ids


def route(c: Routed) -> Call:
    return partial(routed, c)


def _product(weight: Tensor) -> _Product:
    return lambda rows, offs: torch._grouped_mm(rows, weight.mT, offs)


def _layer(c: Forward, first: _Product, second: _Product) -> Call:
    top_k, device = c.model.top_k, c.x.device

    def call() -> Tensor:
        share, ids = routed(c)
        share, (experts, order) = share.to(BF16), ids.flatten().sort()
        every = torch.arange(len(c.router), device=device)
        offs = torch.searchsorted(experts, every, right=True).int()

        def biased(result: Tensor, bias: Tensor | None) -> Tensor:
            return result if bias is None else result + bias[experts]

        y = c.x[order // top_k]
        if c.model.weight_on_input:
            y = y * share.flatten()[order, None]
        y = c.layer.activate(biased(first(y, offs), c.layer.biases[0]))
        y = biased(second(y, offs), c.layer.biases[1])
        back = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=device))
        y = y[back].view(len(c.x), top_k, -1)
        return (y if c.model.weight_on_input else y * share[..., None]).sum(1)

    return call


def layer(c: Forward) -> Call | None:
    return _layer(c, _product(c.w13.data), _product(c.w2.data)) if c.format == "bf16" else None


train = train_fp8 = layer  # torch has no FP8 step, so its BF16 one is the rival


def lora(c: Adapted) -> Call | None:
    """Separate low-rank products, beside BF16 weights that are dequantised beforehand."""

    def adapted(w: Weights, *adapters: Tensor) -> _Product:
        c.copies += (copy := w.in_bf16(c.model.experts),)
        base, a, b = map(_product, (copy, *adapters))
        return lambda rows, offs: base(rows, offs) + b(a(rows, offs), offs)

    if c.x.dtype != BF16:
        return None
    return _layer(c, adapted(c.w13, *c.adapters[:2]), adapted(c.w2, *c.adapters[2:]))


def router(c: RouterGemm) -> Call | None:
    if c.out_dtype == BF16:
        return partial(F.linear, c.x, c.w)
    return partial(torch.mm, c.x, c.w.T, out_dtype=c.out_dtype) if c.x.is_cuda else None


def hgemm(c: Hgemm) -> Call:
    return partial(torch.mm, c.a, c.b)


def gemm(c: Gemm) -> Call | None:
    if c.w.format == "bf16":
        return partial(torch._grouped_mm, c.a, c.b, c.offs)
    if c.w.format != "fp8-row" or not c.a.is_cuda:
        return None
    arguments, fast = (c.a, c.b, c.a_scale, c.w.scale, c.offs), c.variant == "fp8-row"
    return partial(torch._scaled_grouped_mm, *arguments, out_dtype=BF16, use_fast_accum=fast)


def tiles(c: Tiles) -> Call | None:
    """BF16 operands, dequantised beforehand."""
    if len(c.ids) % c.used:
        return None
    x, w = c.x.expert(0).to(BF16).unflatten(0, (c.used, -1)), c.w.in_bf16(c.used)
    return lambda: torch.bmm(x, w.mT).flatten(0, 1)
