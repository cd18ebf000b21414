"""The MoE layer."""

import math
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from . import ops
from ._activations import RAW_BY_NAME, SwiGLU, activation_arguments, unknown_activation
from ._autograd.common import any_autocast, autocast, wants_gradient
from ._autograd.function import apply, sample
from ._autograd.layer import Experts
from ._autograd.shares import SharingExperts, SharingRoute, SharingRouterGemm, has_fp16_shares
from ._routing import Routing, arguments_of, dsv3_router_gemm, route, select_experts
from ._runtime.library import _operator, any_layout, refused_layout, require_tensor
from ._runtime.limits import is_large, require_layer
from ._weights import QuantizedWeight, Weight, operand_of

_fused_experts = any_layout(ops.fused_experts_out)
_fused_moe = any_layout(ops.fused_moe_out)
_plan_fused_moe = _operator("_plan_fused_moe_out")
torch.library.register_vmap(  # one sample has the shapes of all
    _plan_fused_moe, lambda _, axes, *args: (_plan_fused_moe(*sample(args, axes, 0)), None)
)


def check_interleavable(w13: Weight) -> None:
    if getattr(w13, "_concatenated", False):
        raise ValueError("interleaved: a result of concat_gate_up has gate's rows first; got True")


def _require_limits(
    hidden: Tensor, w13: Weight, w2: Weight, choice: Tensor, top_k: int | None = None
) -> None:
    """`choice` is `topk_ids`, or with `top_k` the router's weight."""
    if isinstance(hidden, Tensor) and isinstance(choice, Tensor):
        if top_k is None:
            require_layer(hidden, w13, w2, sum(choice.shape[-1:]), None)
        else:
            require_layer(hidden, w13, w2, top_k, sum(choice.shape[:1]))


def _new_workspace(
    hidden: Tensor, w13: Weight, w2: Weight, top_k: int, router_rows: int | None
) -> Tensor:
    experts = 0 if router_rows is None else router_rows
    try:
        width = hidden.shape[-1]
        sizes = hidden.numel() // width, top_k, width, w2.shape[2], experts
    except (AttributeError, IndexError, ZeroDivisionError):
        require_tensor("hidden", hidden)
        operand_of("w13", w13), operand_of("w2", w2)
        # Sizes of the wrong rank count as 0 here, and reach the operator's checks.
        *leading, width = hidden.shape or (0,)
        sizes = math.prod(leading), top_k, width, sum(w2.shape[2:3]), experts
    size = ops.moe_workspace_bytes(*sizes)
    if is_large(size):  # as it is wherever the result is large
        require_layer(hidden, w13, w2, top_k, router_rows)
    return hidden.new_empty(size, dtype=torch.uint8)


def _new_result(hidden: Tensor) -> Tensor:
    require_tensor("hidden", hidden)
    if hidden.is_contiguous():  # quicker than naming the format
        return torch.empty_like(hidden)
    return torch.empty_like(hidden, memory_format=torch.contiguous_format)


def _check_moe(
    hidden: Tensor,
    router_weight: Tensor,
    w13: Weight,
    w2: Weight,
    routing: Routing,
    options: tuple[Any, ...],
    workspace: Tensor | None,
) -> None:
    """The whole layer's checks, for a call in steps, whose later checks would follow a launch."""
    if torch.compiler.is_compiling():
        return
    _require_limits(hidden, w13, w2, router_weight, arguments_of(routing)[0])
    out = _new_result(hidden)
    require_tensor("router_weight", router_weight)
    try:
        _plan_fused_moe(
            hidden, router_weight, *operand_of("w13", w13), *operand_of("w2", w2),
            *arguments_of(routing), *options,
            out.new_empty(0, dtype=torch.uint8) if workspace is None else workspace, out,
        )  # fmt: skip
    except ValueError as error:
        if refused_layout(error) is None:
            raise


def _experts_with_gradients(
    hidden: Tensor,
    w13: Weight,
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    options: tuple[Any, ...],
    workspace: Tensor | None,
    *wide: Tensor,
) -> Tensor:
    """`wide` is `hidden` in FP32, if that takes its gradient."""
    require_tensor("hidden", hidden)
    require_tensor("topk_weights", topk_weights)
    require_tensor("topk_ids", topk_ids)
    if workspace is not None:
        require_tensor("workspace", workspace)
    return apply(
        SharingExperts if wide else Experts,
        None if torch.compiler.is_compiling() else workspace,  # a compiled graph owns its memory
        hidden, *operand_of("w13", w13), *operand_of("w2", w2), topk_weights, topk_ids, *options,
        *wide,
    )  # fmt: skip


def fused_experts(
    hidden: Tensor,
    w13: Weight,
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str | SwiGLU = "silu",
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    interleaved: bool = False,
    apply_router_weight_on_input: bool = False,
    expert_map: Tensor | None = None,
    quantize_activations: bool | None = False,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """For each token, the sum over its slots of weight * (w2 @ act(w13 @ x + b13) + b2).

    Args:
        hidden: BF16 or FP16 [..., H].
        w13: [E, 2I, H], with gate's rows first; [E, I, H] for "relu2". A tensor of `hidden`'s
            type, which may be a transposed view, or a quantised weight.
        w2: [E, H, I], likewise.
        topk_weights: [..., k], FP32 or of `hidden`'s type.
        topk_ids: int32 or int64 [..., k]. An id that is out of range is an empty slot.
        activation: "silu", "gelu_tanh", "relu2" or a `SwiGLU`.
        w13_bias: [E, 2I], FP32 or of `hidden`'s type.
        w2_bias: [E, H], likewise.
        interleaved: gate's rows are the even ones of `w13`.
        apply_router_weight_on_input: the slot's weight scales x, and not the result.
        expert_map: int32 or int64 [all experts], from an id to its local expert.
        quantize_activations: for FP8 weights, True rounds each GEMM's input to FP8, False keeps
            its 16 bits, and None takes the faster for the batch.
        out: like `hidden`, to write into. The call is then outside autograd and autocast.
        workspace: uint8 scratch memory of at least `ops.moe_workspace_bytes`, to use instead of
            allocating.
    """
    if out is None and any_autocast():
        hidden, w13, w2 = autocast(hidden, w13, w2)
    # Spelled out here and in `fused_moe`: calls of helpers would exceed the wrapper's allowance.
    first, first_scale, first_row_scale = (
        w13._arguments if isinstance(w13, QuantizedWeight) else (w13, None, None)
    )
    second, second_scale, second_row_scale = (
        w2._arguments if isinstance(w2, QuantizedWeight) else (w2, None, None)
    )
    try:
        kind, limit, alpha, up_offset = (
            RAW_BY_NAME[activation] if isinstance(activation, str) else activation._activation
        )
    except (KeyError, AttributeError):
        raise unknown_activation(activation) from None
    if interleaved:
        check_interleavable(w13)
    if (
        out is None
        and is_grad_enabled()
        and wants_gradient(hidden, w13, w2, topk_weights, w13_bias, w2_bias)
    ):
        options = (
            kind, limit, alpha, up_offset, w13_bias, w2_bias, interleaved,
            apply_router_weight_on_input, expert_map, quantize_activations,
        )  # fmt: skip
        _require_limits(hidden, w13, w2, topk_ids)
        return _experts_with_gradients(hidden, w13, w2, topk_weights, topk_ids, options, workspace)
    if workspace is None:
        require_tensor("topk_ids", topk_ids)
        shape = topk_ids.shape
        workspace = _new_workspace(hidden, w13, w2, shape[-1] if shape else 0, None)
    elif out is None and isinstance(hidden, Tensor) and is_large(hidden.numel()):
        _require_limits(hidden, w13, w2, topk_ids)
    result = _new_result(hidden) if out is None else out
    _fused_experts(
        out is not None,
        hidden, first, first_scale, first_row_scale, second, second_scale, second_row_scale,
        topk_weights, topk_ids, kind, limit, alpha, up_offset, w13_bias, w2_bias, interleaved,
        apply_router_weight_on_input, expert_map, quantize_activations, workspace, result,
    )  # fmt: skip
    return result


def fused_moe(
    hidden: Tensor,
    router_weight: Tensor,
    w13: Weight,
    w2: Weight,
    routing: Routing,
    *,
    activation: str | SwiGLU = "silu",
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    interleaved: bool = False,
    apply_router_weight_on_input: bool = False,
    expert_map: Tensor | None = None,
    quantize_activations: bool | None = False,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """A whole layer: `route(hidden, router_weight, routing)`, and then `fused_experts`.

    `router_weight` is [all experts, H], of `hidden`'s type. The options are `fused_experts`'s.
    """
    if out is None and any_autocast():
        hidden, router_weight, w13, w2 = autocast(hidden, router_weight, w13, w2)
    rule = routing._arguments if isinstance(routing, Routing) else arguments_of(routing)
    (
        top_k,
        scoring,
        renormalize,
        scale,
        expert_scale,
        groups,
        top_groups,
        selection_bias,
        logit_bias,
    ) = rule
    first, first_scale, first_row_scale = (
        w13._arguments if isinstance(w13, QuantizedWeight) else (w13, None, None)
    )
    second, second_scale, second_row_scale = (
        w2._arguments if isinstance(w2, QuantizedWeight) else (w2, None, None)
    )
    try:
        kind, limit, alpha, up_offset = (
            RAW_BY_NAME[activation] if isinstance(activation, str) else activation._activation
        )
    except (KeyError, AttributeError):
        raise unknown_activation(activation) from None
    if interleaved:
        check_interleavable(w13)
    if (
        out is None
        and is_grad_enabled()
        and wants_gradient(
            hidden, router_weight, w13, w2, w13_bias, w2_bias, expert_scale, logit_bias
        )
    ):
        options = (
            kind, limit, alpha, up_offset, w13_bias, w2_bias, interleaved,
            apply_router_weight_on_input, expert_map, quantize_activations,
        )  # fmt: skip
        _check_moe(hidden, router_weight, w13, w2, routing, options, workspace)
        if has_fp16_shares(hidden):
            wide = hidden.float()
            weights, ids = apply(SharingRoute, hidden, router_weight, *rule, wide)
            return _experts_with_gradients(hidden, w13, w2, weights, ids, options, workspace, wide)
        weights, ids = route(hidden, router_weight, routing)
        return _experts_with_gradients(hidden, w13, w2, weights, ids, options, workspace)
    if workspace is None:
        require_tensor("router_weight", router_weight)
        shape = router_weight.shape
        workspace = _new_workspace(hidden, w13, w2, top_k, shape[0] if shape else 0)
    elif out is None and isinstance(hidden, Tensor) and is_large(hidden.numel()):
        _require_limits(hidden, w13, w2, router_weight, top_k)
    result = _new_result(hidden) if out is None else out
    _fused_moe(
        out is not None,
        hidden, router_weight, first, first_scale, first_row_scale, second, second_scale,
        second_row_scale, top_k, scoring, renormalize, scale, expert_scale, groups, top_groups,
        selection_bias, logit_bias, kind, limit, alpha, up_offset, w13_bias, w2_bias, interleaved,
        apply_router_weight_on_input, expert_map, quantize_activations, workspace, result,
    )  # fmt: skip
    return result


def moe_and_logits(
    hidden: Tensor,
    router_weight: Tensor,
    w13: Tensor,
    w2: Tensor,
    routing: Routing,
    *,
    activation: str | SwiGLU,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`fused_moe`'s result, and its FP32 logits, which have a gradient too."""
    hidden, router_weight, w13, w2 = autocast(hidden, router_weight, w13, w2)
    options = *activation_arguments(activation), w13_bias, w2_bias, False, False, None, False
    _check_moe(hidden, router_weight, w13, w2, routing, options, None)
    if has_fp16_shares(hidden):
        wide = hidden.float()
        logits = apply(SharingRouterGemm, hidden, router_weight, torch.float32, wide)
        weights, ids = select_experts(logits, routing)
        return _experts_with_gradients(hidden, w13, w2, weights, ids, options, None, wide), logits
    logits = dsv3_router_gemm(hidden, router_weight, torch.float32)
    weights, ids = select_experts(logits, routing)
    y = fused_experts(
        hidden, w13, w2, weights, ids, activation=activation, w13_bias=w13_bias, w2_bias=w2_bias
    )
    return y, logits
