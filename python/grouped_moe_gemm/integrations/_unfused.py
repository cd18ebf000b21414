"""Experts as two grouped GEMMs, with the model's own code between and after them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._autograd.common import refuse_second_order
from .._autograd.function import apply
from .._fp16 import range_factors
from .._gemm.experts import moe_group_gemm
from .._gemm.grouped import grouped_mm
from .._runtime.library import copying, opaque_op
from .._weights import QuantizedWeight, Weight, takes_fp8_activations

_group_gemm = copying(ops.moe_group_gemm_out)


def _new_input_gradient(gradient: Tensor, ends: Tensor, width: int, *weight: Any) -> Tensor:
    return gradient.new_empty(gradient.shape[0], width)


def _input_gradient(gradient: Tensor, ends: Tensor, width: int, *weight: Any) -> Tensor:
    """Each expert times the identity gives its values, with no wait for the device."""
    experts, height, _ = weight[0].shape
    identity = torch.eye(width, dtype=gradient.dtype, device=gradient.device)[None]
    values = gradient.new_empty(experts, width, height)
    for e in range(experts):
        parts = [None if part is None else part[e : e + 1] for part in weight]
        _group_gemm(identity, *parts, None, values[e : e + 1])
    out = _new_input_gradient(gradient, ends, width)
    return grouped_mm(gradient.detach(), values.mT, ends, out=out)


# An operator, so that torch.compile does not unroll the loop over experts.
_through_quantized = opaque_op(
    "_quantized_input_gradient(Tensor gradient, Tensor ends, int width, Tensor data, "
    "Tensor? scale, Tensor? row_scale) -> Tensor",
    _input_gradient,
    _new_input_gradient,
)


def _product(rows: Tensor, ends: Tensor, weight: QuantizedWeight, quantize: bool | None) -> Tensor:
    counts = ends.diff(prepend=ends.new_zeros(1))
    return moe_group_gemm(rows, weight, counts, quantize_activations=quantize)


class _QuantizedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, ends: Tensor, weight: QuantizedWeight, quantize: bool | None
    ) -> Tensor:
        ctx.save_for_backward(ends, *weight.raw_arguments)
        ctx.width = weight.shape[2]
        return _product(rows.detach(), ends, weight, quantize)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order(gradient)
        ends, *weight = ctx.saved_tensors
        return _through_quantized(gradient, ends, ctx.width, *weight), None, None, None


def _shrunk(values: Tensor, dim: int, limit: float) -> tuple[Tensor, Tensor]:
    factors = range_factors(values.detach(), dim, limit)
    return (values.detach() / factors).half(), factors


class _Fp16Product(torch.autograd.Function):
    """From FP32 rows to FP32 rows. They shrink to below 2 for the GEMM, so that sums fit FP16."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, ends: Tensor, weight: Weight, quantize: bool | None
    ) -> Tensor:
        small, factors = _shrunk(rows, 1, 2)
        ctx.width = weight.shape[2]
        if isinstance(weight, Tensor):
            ctx.save_for_backward(rows, ends, weight, None, None)
            return grouped_mm(small, weight.detach().mT, ends) * factors
        ctx.save_for_backward(None, ends, *weight.raw_arguments)
        return _product(small, ends, weight, quantize) * factors

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order(gradient)
        rows, ends, *weight = ctx.saved_tensors
        small, factors = _shrunk(gradient, 1, 2)
        if rows is None:
            return _through_quantized(small, ends, ctx.width, *weight) * factors, None, None, None
        for_weight = None
        if ctx.needs_input_grad[2]:
            (left, down), (right, across) = _shrunk(gradient, 0, 2**15), _shrunk(rows, 0, 2**15)
            sums = grouped_mm(left.T, right, ends, out_dtype=torch.float32)
            for_weight = (sums * down.T * across).half()
        return grouped_mm(small, weight[0].detach(), ends) * factors, None, for_weight, None


def _check(
    hidden: Tensor, w13: Weight, w2: Weight, weights: Tensor, ids: Tensor, quantize: bool | None
) -> None:
    if hidden.dim() != 2 or hidden.shape[1] != w13.shape[2]:
        raise ValueError(
            f"hidden_states: shape must be [T, H = {w13.shape[2]}]; got {list(hidden.shape)}"
        )
    if ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"top_k_index: dtype must be int32 or int64; got {ids.dtype}")
    if ids.dim() != 2 or ids.shape[0] != hidden.shape[0]:
        raise ValueError(
            f"top_k_index: shape must be [T = {hidden.shape[0]}, k]; got {list(ids.shape)}"
        )
    if weights.shape != ids.shape:
        raise ValueError(
            f"top_k_weights: shape must be top_k_index's, {list(ids.shape)}; "
            f"got {list(weights.shape)}"
        )
    if quantize and not (takes_fp8_activations(w13) or takes_fp8_activations(w2)):
        raise ValueError("quantize_activations: True needs an FP8, MXFP4 or INT4 weight; got none")


def unfused_experts(
    hidden: Tensor,
    w13: Weight,
    w2: Weight,
    weights: Tensor,
    ids: Tensor,
    *,
    activation: Callable[[Tensor], Tensor],
    norm: Callable[[Tensor, Tensor], Tensor] | None,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    quantize_activations: bool | None,
) -> Tensor:
    """As `fused_experts`. `norm` takes the slots' results and their experts, before the sum."""
    _check(hidden, w13, w2, weights, ids, quantize_activations)
    (tokens, top_k), experts = ids.shape, w13.shape[0]
    empty = (ids < 0) | (ids >= experts)
    # Empty slots sort past the last group, where the GEMMs read nothing and write zeros.
    keys, order = ids.masked_fill(empty, experts).flatten().sort(stable=True)
    ends = torch.searchsorted(
        keys, torch.arange(experts, dtype=keys.dtype, device=keys.device), right=True
    )
    owners = keys.clamp(max=experts - 1)

    # What passes between the GEMMs may not fit FP16.
    wide = hidden.dtype == torch.float16
    between = torch.float32 if wide else hidden.dtype

    def project(rows: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        if isinstance(weight, Tensor) and not wide:
            return grouped_mm(rows, weight.mT, ends, bias=bias)
        quantize = quantize_activations if takes_fp8_activations(weight) else None
        rows = apply(_Fp16Product if wide else _QuantizedProduct, rows, ends, weight, quantize)
        return rows if bias is None else (rows + bias.float()[owners]).to(rows.dtype)

    # Repeated and then permuted, so that backward sums a token's slots in a fixed order.
    rows = hidden.to(between)[:, None].expand(-1, top_k, -1).flatten(0, 1).index_select(0, order)
    rows = project(activation(project(rows, w13, w13_bias)).to(between), w2, w2_bias)
    if norm is not None:
        rows = norm(rows, owners)
    slots = torch.empty_like(rows).index_copy(0, order, rows).view(tokens, top_k, rows.shape[1])
    slots = slots.masked_fill(empty[..., None], 0)
    return (slots * weights.float().masked_fill(empty, 0)[..., None]).sum(1).to(hidden.dtype)
