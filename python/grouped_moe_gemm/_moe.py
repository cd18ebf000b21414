"""The MoE layer."""

import math
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from . import ops
from ._activations import SwiGLU, activation_arguments
from ._autograd.common import any_autocast, autocast, wants_gradient
from ._autograd.function import apply, sample
from ._autograd.layer import Experts
from ._autograd.routing import Route
from ._autograd.shares import SharingExperts, SharingRoute, SharingRouterGemm, has_fp16_shares
from ._routing import Routing, arguments_of, dsv3_router_gemm, select_experts
from ._runtime.arguments import EXPERT_SCALE, LOGIT_BIAS
from ._runtime.library import (
    _operator,
    any_layout,
    direct_call,
    mark_changed,
    refused_layout,
    require_tensor,
)
from ._runtime.limits import is_large, require_layer
from ._weights import Weight, operand_of

_fused_experts = any_layout(ops.fused_experts_out)
_fused_moe = any_layout(ops.fused_moe_out)
_BIASES = slice(4, 6)  # among the options, after the activation
# These allocate a `workspace` or an `out` that is None.
_direct_experts, _direct_moe = direct_call(ops.fused_experts_out), direct_call(ops.fused_moe_out)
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
    require_tensor("hidden", hidden)
    # Sizes of the wrong rank count as 0 here, and reach the operator's checks.
    *leading, width = hidden.shape or (0,)
    experts = 0 if router_rows is None else router_rows
    size = ops.moe_workspace_bytes(math.prod(leading), top_k, width, sum(w2.shape[2:3]), experts)
    if is_large(size):  # as it is wherever the result is large
        require_layer(hidden, w13, w2, top_k, router_rows)
    return hidden.new_empty(size, dtype=torch.uint8)


def new_result(hidden: Tensor) -> Tensor:
    require_tensor("hidden", hidden)
    return torch.empty_like(hidden, memory_format=torch.contiguous_format)


def _check_moe(
    hidden: Tensor,
    router_weight: Tensor,
    w13: Weight,
    w2: Weight,
    rule: tuple[Any, ...],
    options: tuple[Any, ...],
    workspace: Tensor | None,
) -> None:
    """The whole layer's checks, for a call in steps, whose later checks would follow a launch."""
    if torch.compiler.is_compiling():
        return
    _require_limits(hidden, w13, w2, router_weight, rule[0])
    out = new_result(hidden)
    require_tensor("router_weight", router_weight)
    try:
        _plan_fused_moe(
            hidden, router_weight, *operand_of("w13", w13), *operand_of("w2", w2),
            *rule, *options, workspace, out,
        )  # fmt: skip
    except ValueError as error:
        # The steps copy such a layout, and replace a workspace that is too small.
        if refused_layout(error) is None and not str(error).startswith("workspace: must hold"):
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
    options = (
        *activation_arguments(activation), w13_bias, w2_bias, interleaved,
        apply_router_weight_on_input, expert_map, quantize_activations,
    )  # fmt: skip
    if interleaved:
        check_interleavable(w13)
    return _experts(hidden, w13, w2, topk_weights, topk_ids, options, workspace, out)


def _experts(
    hidden: Tensor,
    w13: Weight,
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    options: tuple[Any, ...],
    workspace: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    if out is None and any_autocast():
        hidden, w13, w2 = autocast(hidden, w13, w2)
    first, second = operand_of("w13", w13), operand_of("w2", w2)
    if (
        out is None
        and is_grad_enabled()
        and wants_gradient(hidden, w13, w2, topk_weights, *options[_BIASES])
    ):
        _require_limits(hidden, w13, w2, topk_ids)
        return _experts_with_gradients(hidden, w13, w2, topk_weights, topk_ids, options, workspace)
    if not is_dynamo_compiling():
        result = _direct_experts(
            hidden, first, second, topk_weights, topk_ids, options, workspace, out
        )
        if result is not None:
            if out is not None:
                mark_changed((out,))
            return result
    if workspace is None:
        require_tensor("topk_ids", topk_ids)
        workspace = _new_workspace(hidden, w13, w2, sum(topk_ids.shape[-1:]), None)
    elif out is None:
        _require_limits(hidden, w13, w2, topk_ids)
    result = new_result(hidden) if out is None else out
    args = hidden, *first, *second, topk_weights, topk_ids, *options
    _fused_experts(out is not None, *args, workspace, result)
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
    options = (
        *activation_arguments(activation), w13_bias, w2_bias, interleaved,
        apply_router_weight_on_input, expert_map, quantize_activations,
    )  # fmt: skip
    if interleaved:
        check_interleavable(w13)
    return moe(hidden, router_weight, w13, w2, arguments_of(routing), options, workspace, out)


def moe(
    hidden: Tensor,
    router_weight: Tensor,
    w13: Weight,
    w2: Weight,
    rule: tuple[Any, ...],
    options: tuple[Any, ...],
    workspace: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`fused_moe`, with the routing and the options as the raw op takes them."""
    if out is None and any_autocast():
        hidden, router_weight, w13, w2 = autocast(hidden, router_weight, w13, w2)
    first, second = operand_of("w13", w13), operand_of("w2", w2)
    if (
        out is None
        and is_grad_enabled()
        and wants_gradient(
            hidden, router_weight, w13, w2, *options[_BIASES], rule[EXPERT_SCALE], rule[LOGIT_BIAS]
        )
    ):
        _check_moe(hidden, router_weight, w13, w2, rule, options, workspace)
        wide = (hidden.float(),) if has_fp16_shares(hidden) else ()
        weights, ids = apply(SharingRoute if wide else Route, hidden, router_weight, *rule, *wide)
        return _experts_with_gradients(hidden, w13, w2, weights, ids, options, workspace, *wide)
    if not is_dynamo_compiling():
        result = _direct_moe(hidden, router_weight, first, second, rule, options, workspace, out)
        if result is not None:
            if out is not None:
                mark_changed((out,))
            return result
    if workspace is None:
        require_tensor("router_weight", router_weight)
        workspace = _new_workspace(hidden, w13, w2, rule[0], sum(router_weight.shape[:1]))
    elif out is None:
        _require_limits(hidden, w13, w2, router_weight, rule[0])
    result = new_result(hidden) if out is None else out
    _fused_moe(
        out is not None, hidden, router_weight, *first, *second, *rule, *options, workspace, result
    )
    return result


def moe_and_logits(
    hidden: Tensor,
    router_weight: Tensor,
    w13: Tensor,
    w2: Tensor,
    routing: Routing,
    options: tuple[Any, ...],
) -> tuple[Tensor, Tensor]:
    """`moe`'s result, and its FP32 logits, which have a gradient too."""
    hidden, router_weight, w13, w2 = autocast(hidden, router_weight, w13, w2)
    _check_moe(hidden, router_weight, w13, w2, routing._arguments, options, None)
    if has_fp16_shares(hidden):
        wide = hidden.float()
        logits = apply(SharingRouterGemm, hidden, router_weight, torch.float32, wide)
        weights, ids = select_experts(logits, routing)
        return _experts_with_gradients(hidden, w13, w2, weights, ids, options, None, wide), logits
    logits = dsv3_router_gemm(hidden, router_weight, torch.float32)
    return _experts(hidden, w13, w2, *select_experts(logits, routing), options, None, None), logits
