"""The two ways in which engines add a shared expert to a layer. Each takes a kernel in Triton."""

# Triton evaluates annotations as part of a kernel, so those have none for mypy.
# mypy: disable-error-code="no-untyped-def"

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import triton  # type: ignore[import-untyped, import-not-found, unused-ignore]
import triton.language as tl  # type: ignore[import-untyped, import-not-found, unused-ignore]
from torch import Tensor

from ..cases.base import Call, Forms
from ..cases.serving import Block
from ..weights import Weights
from .glue import Experts, as_layer, operands_of, softmax_route


@triton.jit
def _share(x, gate, HIDDEN: tl.constexpr, BLOCK: tl.constexpr):
    """The shared expert's weight for this program's token."""
    share = 1.0
    if gate is not None:
        at = tl.arange(0, BLOCK)
        row = tl.load(x + tl.program_id(0) * HIDDEN + at, mask=at < HIDDEN, other=0).to(tl.float32)
        logit = tl.sum(row * tl.load(gate + at, mask=at < HIDDEN, other=0).to(tl.float32))
        share = 1 / (1 + tl.exp(-logit))
    return share


@triton.jit
def _append_slot(
    share, ids, more_share, more_ids, x, gate,
    EXPERT: tl.constexpr, K: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, slot = tl.program_id(0), tl.arange(0, 32)
    weight = tl.load(share + token * K + slot, mask=slot < K)
    weight = tl.where(slot < K, weight, _share(x, gate, HIDDEN, BLOCK))
    expert = tl.load(ids + token * K + slot, mask=slot < K, other=EXPERT)
    tl.store(more_share + token * (K + 1) + slot, weight, mask=slot <= K)
    tl.store(more_ids + token * (K + 1) + slot, expert, mask=slot <= K)


@triton.jit
def _add_result(out, y, x, gate, HIDDEN: tl.constexpr, BLOCK: tl.constexpr):
    at, inside = tl.program_id(0) * HIDDEN + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < HIDDEN
    total = tl.load(out + at, mask=inside).to(tl.float32)
    total += tl.load(y + at, mask=inside).to(tl.float32) * _share(x, gate, HIDDEN, BLOCK)
    tl.store(out + at, total, mask=inside)


def _sizes(c: Block) -> dict[str, int]:
    return {"HIDDEN": c.model.hidden, "BLOCK": triton.next_power_of_2(c.model.hidden)}


def _concatenated(first: Weights, second: Weights) -> Weights:
    return Weights(first.format, *map(torch.cat, zip(first.tensors, second.tensors, strict=True)))


def joined(experts: Experts, c: Block) -> Call | None:
    """As one more expert, which every token visits."""

    def join() -> dict[str, Any]:
        w13, w2 = map(_concatenated, (c.w13, c.w2), c.shared)
        return {"w13": w13, "w2": w2, "prepared": {}}

    operands, tokens, top_k = operands_of(c), len(c.x), c.model.top_k
    if top_k >= 32:  # the slots that `_append_slot` holds
        return None
    run = experts(replace(operands, top_k=top_k + 1, **operands.cached("joined", join)))
    if run is None:
        return None
    route = softmax_route(c.x, c.router, top_k)

    def call() -> Tensor:
        slots = route()
        more = [tensor.new_empty(tokens, top_k + 1) for tensor in slots]
        _append_slot[(tokens,)](*slots, *more, c.x, c.gate, c.model.experts, top_k, **_sizes(c))
        return run(*more)

    return call


def _beside(experts: Experts, dense: Callable[[Block], Call | None], c: Block) -> Call | None:
    """As dense GEMMs on a second stream. `dense` gives the call of the shared expert alone."""
    if (routed := as_layer(experts, c)) is None or (shared := dense(c)) is None:
        return None
    side = torch.cuda.Stream()

    def call() -> Tensor:
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            y = shared()
        out = routed()
        main.wait_stream(side)
        _add_result[(len(c.x),)](out, y, c.x, c.gate, **_sizes(c), num_warps=8)
        return out

    return call


def both_ways(experts: Experts, dense: Callable[[Block], Call | None], c: Block) -> Forms:
    return {"joined": joined(experts, c), "beside": _beside(experts, dense, c)}
