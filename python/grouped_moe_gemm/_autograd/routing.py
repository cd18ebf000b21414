"""The router's GEMM, selection, and both together, as autograd functions."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._fp16 import range_factors
from .._runtime.arguments import EXPERT_SCALE, LOGIT_BIAS, Rule
from .._runtime.library import copying, declarations, opaque_op, packed
from .common import in_places, new_gradient, present, refuse_second_order

_router_gemm = copying(ops.dsv3_router_gemm_out)
_select = copying(ops.select_experts_out)
_route = copying(ops.route_out)
_select_backward = copying(ops._select_experts_backward_out)
_multiply = copying(ops.grouped_mm_out)

_RULE = declarations(ops.select_experts_out, Rule._fields)


def new_logits(hidden: Tensor, weight: Tensor, dtype: torch.dtype | None) -> Tensor:
    return hidden.new_empty((*hidden.shape[:-1], *weight.shape[:1]), dtype=dtype)


def new_choice(like: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    shape = (*like.shape[:-1], top_k)
    return like.new_empty(shape, dtype=torch.float32), like.new_empty(shape, dtype=torch.int32)


def _logits(hidden: Tensor, weight: Tensor, dtype: torch.dtype, invariant: bool) -> Tensor:
    logits = new_logits(hidden, weight, dtype)
    _router_gemm(hidden, weight, logits, invariant)
    return logits


def _selected(logits: Tensor, *rule: Any) -> tuple[Tensor, Tensor]:
    choice = new_choice(logits, rule[0])
    _select(logits, *rule, *choice)
    return choice


def _routed(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *rule, invariant = rest
    choice = new_choice(hidden, rule[0])
    _route(hidden, weight, *rule, new_logits(hidden, weight, torch.float32), *choice, invariant)
    return choice


def _matrix(tensor: Tensor) -> Tensor:
    return packed(tensor).view(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _new_logits_gradient(hidden: Tensor, experts: int, dtype: torch.dtype) -> Tensor:
    """[T, E], with rows at multiples of 16 bytes, as the fast GEMMs need."""
    shape = math.prod(hidden.shape[:-1]), -(-experts // 8) * 8
    return hidden.new_empty(shape, dtype=dtype)[:, :experts]


def _new_gradients(wanted: list[bool], *inputs: Tensor | None) -> list[Tensor | None]:
    return [new_gradient(like, want) for like, want in zip(inputs, wanted, strict=True)]


def _has_wide_gradients(hidden: Tensor, weight: Tensor) -> bool:
    """Whether those of the logits and of `hidden` are FP32, for `shares` to add or for the GEMM."""
    return hidden.dtype is torch.float16 or weight.dtype is torch.float32


def _new_router_gradients(
    wanted: list[bool], hidden: Tensor, weight: Tensor, *vectors: Tensor | None
) -> list[Tensor | None]:
    """Autograd rounds a wide one for `hidden`, where that is needed."""
    if wanted[0] and _has_wide_gradients(hidden, weight):
        wide = hidden.new_empty(hidden.shape, dtype=torch.float32)
        return [wide, *_new_gradients(wanted[1:], weight, *vectors)]
    return _new_gradients(wanted, hidden, weight, *vectors)


def _multiply_gradient(gradient: Tensor, turned: bool, other: Tensor, out: Tensor) -> None:
    """out = gradient [T, E], or its transpose, times `other`.

    An FP32 gradient may not fit FP16, though the product does. So its lines shrink for the GEMM.
    """
    factors = None
    if gradient.dtype != other.dtype:
        factors = range_factors(gradient, 0 if turned else 1, 2**15)
        narrow = _new_logits_gradient(gradient, gradient.shape[1], other.dtype)
        gradient = torch.div(gradient, factors, out=narrow)
    _multiply((gradient.T if turned else gradient)[None], other[None], None, None, out[None])
    if factors is not None:
        out.mul_(factors.view(-1, 1))


def _through_gemm(
    gradient: Tensor,
    hidden: Tensor,
    weight: Tensor,
    for_hidden: Tensor | None,
    for_weight: Tensor | None,
) -> None:
    if for_hidden is not None:
        _multiply_gradient(gradient, False, packed(weight), _matrix(for_hidden))
    if for_weight is not None:
        _multiply_gradient(gradient, True, _matrix(hidden).to(weight.dtype), for_weight)


def _through_selection(
    gradient: Tensor,
    logits: Tensor,
    ids: Tensor,
    rule: tuple[Any, ...],
    for_logits: Tensor | None,
    *for_vectors: Tensor | None,
) -> None:
    logits = _matrix(logits)
    workspace = torch.empty_like(logits, dtype=torch.float32) if present(for_vectors) else None
    _select_backward(
        _matrix(gradient), logits, *rule, _matrix(ids), workspace, for_logits, *for_vectors
    )


def _new_gemm_gradients(
    wanted: list[bool], gradient: Tensor, hidden: Tensor, weight: Tensor
) -> list[Tensor]:
    return present(_new_router_gradients(wanted, hidden, weight))


def _gemm_gradients(
    wanted: list[bool], gradient: Tensor, hidden: Tensor, weight: Tensor
) -> list[Tensor]:
    for_hidden, for_weight = results = _new_router_gradients(wanted, hidden, weight)
    gradient = _matrix(gradient)
    keeps = weight.dtype == torch.float16  # an FP32 gradient may not fit
    dtype = gradient.dtype if keeps else weight.dtype
    if gradient.dtype != dtype or len(weight) % 8:
        gradient = _new_logits_gradient(hidden, len(weight), dtype).copy_(gradient)
    _through_gemm(gradient, hidden, weight, for_hidden, for_weight)
    return present(results)


def _new_select_gradients(
    wanted: list[bool], gradient: Tensor, ids: Tensor, logits: Tensor, *rule: Any
) -> list[Tensor]:
    return present(_new_gradients(wanted, logits, rule[EXPERT_SCALE], rule[LOGIT_BIAS]))


def _select_gradients(
    wanted: list[bool], gradient: Tensor, ids: Tensor, logits: Tensor, *rule: Any
) -> list[Tensor]:
    results = _new_gradients(wanted, logits, rule[EXPERT_SCALE], rule[LOGIT_BIAS])
    for_logits = None if results[0] is None else _matrix(results[0])
    _through_selection(gradient, logits, ids, rule, for_logits, *results[1:])
    return present(results)


def _new_route_gradients(
    wanted: list[bool], gradient: Tensor, ids: Tensor, hidden: Tensor, weight: Tensor, *rule: Any
) -> list[Tensor]:
    vectors = rule[EXPERT_SCALE], rule[LOGIT_BIAS]
    return present(_new_router_gradients(wanted, hidden, weight, *vectors))


def _route_gradients(
    wanted: list[bool], gradient: Tensor, ids: Tensor, hidden: Tensor, weight: Tensor, *rule: Any
) -> list[Tensor]:
    """The logits are computed again: at many experts they would outweigh all else that is saved."""
    results = _new_router_gradients(wanted, hidden, weight, rule[EXPERT_SCALE], rule[LOGIT_BIAS])
    hidden, weight = packed(hidden), packed(weight)
    logits = _logits(hidden, weight, torch.float32, False)
    dtype = torch.float32 if _has_wide_gradients(hidden, weight) else hidden.dtype
    for_logits = _new_logits_gradient(hidden, len(weight), dtype) if any(wanted[:2]) else None
    _through_selection(gradient, logits, ids, rule, for_logits, *results[2:])
    if for_logits is not None:
        _through_gemm(for_logits, hidden, weight, results[0], results[1])
    return present(results)


_gemm_forward = opaque_op(
    "_router_gemm(Tensor hidden_states, Tensor router_weights, ScalarType dtype, "
    "bool batch_invariant) -> Tensor",
    _logits,
    lambda hidden, weight, dtype, _: new_logits(hidden, weight, dtype),
)
_gemm_backward = opaque_op(
    "_router_gemm_gradients(bool[] wanted, Tensor gradient, Tensor hidden, Tensor weight) "
    "-> Tensor[]",
    _gemm_gradients,
    _new_gemm_gradients,
)
_selection_forward = opaque_op(
    f"_select_experts(Tensor logits, {_RULE}) -> (Tensor, Tensor)",
    _selected,
    lambda logits, top_k, *_: new_choice(logits, top_k),
)
_selection_backward = opaque_op(
    "_select_experts_gradients(bool[] wanted, Tensor gradient, Tensor ids, Tensor logits, "
    f"{_RULE}) -> Tensor[]",
    _select_gradients,
    _new_select_gradients,
)
_route_forward = opaque_op(
    f"_route(Tensor hidden, Tensor router_weight, {_RULE}, bool batch_invariant) "
    "-> (Tensor, Tensor)",
    _routed,
    lambda hidden, weight, top_k, *_: new_choice(hidden, top_k),
)
_route_backward = opaque_op(
    "_route_gradients(bool[] wanted, Tensor gradient, Tensor ids, Tensor hidden, Tensor weight, "
    f"{_RULE}) -> Tensor[]",
    _route_gradients,
    _new_route_gradients,
)


def _save_choice(ctx: Any, ids: Tensor, sources: tuple[Tensor, ...], rule: tuple[Any, ...]) -> None:
    """Leaves out the selection bias, which a trainer may then update before the backward pass."""
    ctx.save_for_backward(ids, *sources, rule[EXPERT_SCALE], rule[LOGIT_BIAS])
    ctx.weighting, ctx.groups = rule[:EXPERT_SCALE], rule[5:7]


def _choice_backward(ctx: Any, op: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    refuse_second_order(gradient)
    ids, *sources, expert_scale, logit_bias = ctx.saved_tensors
    needs, count = ctx.needs_input_grad, len(sources)
    wanted = [*needs[:count], needs[count + EXPERT_SCALE], needs[count + LOGIT_BIAS]]
    rule = *ctx.weighting, expert_scale, *ctx.groups, None, logit_bias
    *for_sources, for_scale, for_bias = in_places(
        op(wanted, gradient, ids, *sources, *rule), wanted
    )
    return *for_sources, None, None, None, None, for_scale, None, None, None, for_bias


class RouterGemm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, dtype: torch.dtype, invariant: bool
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return _gemm_forward(hidden, weight, dtype, invariant)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order(gradient)
        wanted = list(ctx.needs_input_grad[:2])
        return *in_places(_gemm_backward(wanted, gradient, *ctx.saved_tensors), wanted), None, None


class Select(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, *rule: Any) -> tuple[Tensor, Tensor]:
        weights, ids = _selection_forward(logits, *rule)
        _save_choice(ctx, ids, (logits,), rule)
        return weights, ids

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return _choice_backward(ctx, _selection_backward, gradient)


class Route(torch.autograd.Function):
    """After the weight come a `Rule` and `batch_invariant`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        weights, ids = _route_forward(hidden, weight, *rest)
        _save_choice(ctx, ids, (hidden, weight), rest)
        return weights, ids

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *_choice_backward(ctx, _route_backward, gradient), None
