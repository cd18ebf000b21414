"""The MoE layer."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from . import ops
from ._activations import ActivationLike, SwiGLU, activation_arguments
from ._autograd.block import GATE_RULE, WholeBlock
from ._autograd.common import any_autocast, wants_gradient
from ._autograd.function import apply, refuse_tangents
from ._autograd.layer import Experts
from ._autograd.no_gradient import without_gradient
from ._autograd.routing import Route
from ._autograd.shares import SharingExperts, SharingRoute, SharingRouterGemm, has_fp16_shares
from ._layer_checks import (
    check_experts,
    check_moe,
    new_result,
    new_workspace,
    require_limits,
    result_dtype,
)
from ._lora import LoRA
from ._precision import Precision, Training, in_fp8, narrowed
from ._routing import Routing, arguments_of, dsv3_router_gemm, select_experts
from ._runtime.arguments import BATCH_INVARIANT, EXPERT_SCALE, LOGIT_BIAS, SHARED_GATE, Block
from ._runtime.library import any_layout, direct_call, mark_changed, require_tensor
from ._shared import SharedExpert, block_of, check_interleavable
from ._weights import Weight, operand_of

_fused_experts = any_layout(ops.fused_experts_out)
_fused_moe = any_layout(ops.fused_moe_out)
_BIASES = slice(4, 6)  # among the options, after the activation
_A13, _A2 = map(Block._fields.index, ("lora_a13", "lora_a2"))
# These allocate a `workspace` or an `out` that is None.
_direct_experts, _direct_moe = direct_call(ops.fused_experts_out), direct_call(ops.fused_moe_out)

__all__ = ["SwiGLU", "fused_experts", "fused_moe"]  # saved files name SwiGLU by this module


def _wide(hidden: Tensor) -> tuple[Tensor, ...]:
    """`hidden` in FP32, if that is to take the shares of its gradient."""
    return (hidden.float(),) if has_fp16_shares(hidden) else ()


def _experts_with_gradients(
    hidden: Tensor,
    w13: Weight,
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    options: tuple[Any, ...],
    workspace: Tensor | None,
    block: tuple[Any, ...],
    training: Training | None,
    *wide: Tensor,
) -> Tensor:
    """`wide` is `hidden` in FP32, if that takes its gradient."""
    require_tensor("hidden", hidden)
    require_tensor("topk_weights", topk_weights)
    require_tensor("topk_ids", topk_ids)
    if workspace is not None:
        require_tensor("workspace", workspace)
    layer = hidden, *operand_of("w13", w13), *operand_of("w2", w2), topk_weights, topk_ids, *options
    if torch.compiler.is_compiling():
        workspace = None  # a compiled graph owns its memory
    if not block and training is None:
        return apply(SharingExperts if wide else Experts, workspace, *layer, *wide)
    block, (masters, fp8) = block or tuple(Block()), training or Training()
    gate = block[SHARED_GATE]
    if fp8 or gate is not None:  # whose kernels run before the layer's own checks
        check_experts(hidden, w13, w2, topk_weights, topk_ids, options, workspace, None, block)
    wide, gates = wide or _wide(hidden), None
    if gate is not None:
        gates, _ = apply(
            SharingRoute if wide else Route, hidden, gate[None], *GATE_RULE, False, *wide
        )
    return apply(
        WholeBlock, workspace, fp8, wide[0] if wide else None, gates, *layer, *block, *masters
    )


def fused_experts(
    hidden: Tensor,
    w13: Weight,
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: ActivationLike = "silu",
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    interleaved: bool = False,
    apply_router_weight_on_input: bool = False,
    expert_map: Tensor | None = None,
    quantize_activations: bool | None = False,
    shared: SharedExpert | None = None,
    batch_invariant: bool = False,
    hidden_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    lora: LoRA | None = None,
    precision: Precision = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """For each token, the sum over its slots of weight * (w2 @ act(w13 @ x + b13) + b2).

    Args:
        hidden: BF16 or FP16 [..., H], or E4M3 with `hidden_scale`.
        w13: [E, 2I, H], with gate's rows first; [E, I, H] without a gate. A tensor of `hidden`'s
            type, which may be a transposed view or a DTensor that is sharded by expert, or a
            quantised weight.
        w2: [E, H, I], likewise.
        topk_weights: [..., k], FP32 or of `hidden`'s type.
        topk_ids: int32 or int64 [..., k]. An id that is out of range is an empty slot.
        activation: a name such as "silu" or "gelu", or a `SwiGLU`, `SiTU` or `SwiGLUStep`.
        w13_bias: [E, 2I], FP32 or of `hidden`'s type.
        w2_bias: [E, H], likewise.
        interleaved: gate's rows are the even ones of `w13`.
        apply_router_weight_on_input: the slot's weight scales x, and not the result.
        expert_map: int32 or int64 [all experts], from an id to its local expert.
        quantize_activations: for FP8 weights, True rounds each GEMM's input to FP8, False keeps
            its 16 bits, and None takes the faster for the batch. For MXFP4 and INT4 weights, True
            lets large batches multiply in FP8.
        shared: an expert that every token visits too.
        batch_invariant: a token's bits depend on no other token, nor on their number.
        hidden_scale: FP32 [..., ceil(H / 128)] or [..., 1]. Such a call has no gradient.
        out_dtype: with `hidden_scale`, BF16 (the default) or FP16. It stands for `hidden`'s type.
        lora: adapters on the routed experts' weights.
        precision: "fp8" multiplies tensor weights in FP8, forward and backward.
        out: like `hidden`, to write into. The call is then outside autograd and autocast.
        workspace: uint8 scratch memory of at least `ops.moe_workspace_bytes`, to use instead of
            allocating.
    """
    if hasattr(w13, "placements"):
        from .distributed._dtensor import sharded_experts

        return sharded_experts(
            hidden, w13, w2, topk_weights, topk_ids, activation=activation, w13_bias=w13_bias,
            w2_bias=w2_bias, interleaved=interleaved,
            apply_router_weight_on_input=apply_router_weight_on_input, expert_map=expert_map,
            quantize_activations=quantize_activations, shared=shared,
            batch_invariant=batch_invariant, hidden_scale=hidden_scale, out_dtype=out_dtype,
            lora=lora, precision=precision, out=out, workspace=workspace,
        )  # fmt: skip
    options = (
        *activation_arguments(activation), w13_bias, w2_bias, interleaved,
        apply_router_weight_on_input, expert_map, quantize_activations,
    )  # fmt: skip
    if interleaved:
        check_interleavable(w13)
    block: tuple[Any, ...] = ()
    if (
        shared is not None
        or batch_invariant is not False
        or hidden_scale is not None
        or lora is not None
    ):
        block = block_of(shared, batch_invariant, interleaved, lora)
    autocasts, training = out is None and any_autocast(), None
    if autocasts or lora is not None or precision is not None:
        hidden, w13, w2, block, training = narrowed(
            hidden, w13, w2, block, precision, autocasts, hidden_scale
        )
    arguments = hidden, w13, w2, topk_weights, topk_ids, options, workspace, out
    if hidden_scale is None and out_dtype is None:
        return _experts(*arguments, block, training)
    dtype = result_dtype(hidden, hidden_scale, out_dtype, out)
    if hidden_scale is None:
        return _experts(*arguments, block, training)
    result = _forward_only(*arguments, (*block, hidden_scale), dtype)
    inputs = hidden, hidden_scale, w13, w2, topk_weights, w13_bias, w2_bias, *block
    return without_gradient(result, *inputs) if out is None else result


def _experts(
    hidden: Tensor,
    w13: Weight,
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    options: tuple[Any, ...],
    workspace: Tensor | None,
    out: Tensor | None,
    block: tuple[Any, ...],
    training: Training | None,
) -> Tensor:
    """`block` is empty, or the fields of a `Block`."""
    if (
        out is None
        and is_grad_enabled()
        and wants_gradient(hidden, w13, w2, topk_weights, *options[_BIASES], *block)
    ):
        require_limits(hidden, w13, w2, block, topk_ids)
        return _experts_with_gradients(
            hidden, w13, w2, topk_weights, topk_ids, options, workspace, block, training
        )
    if training is not None and training.fp8:
        require_limits(hidden, w13, w2, block, topk_ids)
        check_experts(hidden, w13, w2, topk_weights, topk_ids, options, workspace, out, block)
        refuse_tangents(w13, w2, *block)
        w13, w2, options, block = in_fp8(w13, w2, options, block)
    return _forward_only(
        hidden, w13, w2, topk_weights, topk_ids, options, workspace, out, block and (*block, None)
    )


def _forward_only(
    hidden: Tensor,
    w13: Weight,
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    options: tuple[Any, ...],
    workspace: Tensor | None,
    out: Tensor | None,
    rest: tuple[Any, ...],
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`rest` is empty, or all that the raw op takes after `out`."""
    first, second = operand_of("w13", w13), operand_of("w2", w2)
    # For FP8 input a direct call would allocate BF16.
    if not is_dynamo_compiling() and (out is not None or dtype is not torch.float16):
        result = _direct_experts(
            hidden, first, second, topk_weights, topk_ids, options, workspace, out, *rest
        )
        if result is not None:
            if out is not None:
                mark_changed((out,))
            return result
    if workspace is None:
        require_tensor("topk_ids", topk_ids)
        workspace = new_workspace(hidden, w13, w2, sum(topk_ids.shape[-1:]), None, rest)
    elif out is None:
        require_limits(hidden, w13, w2, rest, topk_ids)
    result = new_result(hidden, dtype) if out is None else out
    args = hidden, *first, *second, topk_weights, topk_ids, *options
    _fused_experts(out is not None, *args, workspace, result, *rest)
    return result


def fused_moe(
    hidden: Tensor,
    router_weight: Tensor,
    w13: Weight,
    w2: Weight,
    routing: Routing,
    *,
    activation: ActivationLike = "silu",
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    interleaved: bool = False,
    apply_router_weight_on_input: bool = False,
    expert_map: Tensor | None = None,
    quantize_activations: bool | None = False,
    shared: SharedExpert | None = None,
    batch_invariant: bool = False,
    lora: LoRA | None = None,
    precision: Precision = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """A whole layer: `route(hidden, router_weight, routing)`, and then `fused_experts`.

    `router_weight` is [all experts, H], FP32 or of `hidden`'s type. The options are
    `fused_experts`'s, but for FP8 input.
    """
    if hasattr(w13, "placements"):
        from .distributed._dtensor import sharded_moe

        return sharded_moe(
            hidden, router_weight, w13, w2, routing, activation=activation, w13_bias=w13_bias,
            w2_bias=w2_bias, interleaved=interleaved,
            apply_router_weight_on_input=apply_router_weight_on_input, expert_map=expert_map,
            quantize_activations=quantize_activations, shared=shared,
            batch_invariant=batch_invariant, lora=lora, precision=precision, out=out,
            workspace=workspace,
        )  # fmt: skip
    options = (
        *activation_arguments(activation), w13_bias, w2_bias, interleaved,
        apply_router_weight_on_input, expert_map, quantize_activations,
    )  # fmt: skip
    if interleaved:
        check_interleavable(w13)
    block: tuple[Any, ...] = ()
    if shared is not None or batch_invariant is not False or lora is not None:
        block = block_of(shared, batch_invariant, interleaved, lora)
    return moe(
        hidden,
        router_weight,
        w13,
        w2,
        arguments_of(routing),
        options,
        block,
        workspace,
        out,
        precision,
    )


def moe(
    hidden: Tensor,
    router_weight: Tensor,
    w13: Weight,
    w2: Weight,
    rule: tuple[Any, ...],
    options: tuple[Any, ...],
    block: tuple[Any, ...],
    workspace: Tensor | None = None,
    out: Tensor | None = None,
    precision: Precision = None,
) -> Tensor:
    """`fused_moe`, with the routing and the options as the raw op takes them."""
    autocasts, training = out is None and any_autocast(), None
    if (
        autocasts
        or precision is not None
        or (block and (block[_A13] is not None or block[_A2] is not None))
    ):
        hidden, w13, w2, block, training = narrowed(hidden, w13, w2, block, precision, autocasts)
    first, second = operand_of("w13", w13), operand_of("w2", w2)
    if (
        out is None
        and is_grad_enabled()
        and wants_gradient(
            hidden,
            router_weight,
            w13,
            w2,
            *options[_BIASES],
            rule[EXPERT_SCALE],
            rule[LOGIT_BIAS],
            *block,
        )
    ):
        check_moe(hidden, router_weight, w13, w2, rule, options, workspace, block)
        wide, invariant = _wide(hidden), bool(block and block[BATCH_INVARIANT])
        weights, ids = apply(
            SharingRoute if wide else Route, hidden, router_weight, *rule, invariant, *wide
        )
        return _experts_with_gradients(
            hidden, w13, w2, weights, ids, options, workspace, block, training, *wide
        )
    if precision is not None:
        check_moe(hidden, router_weight, w13, w2, rule, options, workspace, block, out)
        refuse_tangents(w13, w2, *block)
        w13, w2, options, block = in_fp8(w13, w2, options, block)
        first, second = w13.raw_arguments, w2.raw_arguments
    if not is_dynamo_compiling():
        result = _direct_moe(
            hidden, router_weight, first, second, rule, options, workspace, out, *block
        )
        if result is not None:
            if out is not None:
                mark_changed((out,))
            return result
    if workspace is None:
        require_tensor("router_weight", router_weight)
        workspace = new_workspace(hidden, w13, w2, rule[0], sum(router_weight.shape[:1]), block)
    elif out is None:
        require_limits(hidden, w13, w2, block, router_weight, rule[0])
    result = new_result(hidden) if out is None else out
    _fused_moe(
        out is not None,
        hidden,
        router_weight,
        *first,
        *second,
        *rule,
        *options,
        workspace,
        result,
        *block,
    )
    return result


def moe_and_logits(
    hidden: Tensor,
    router_weight: Tensor,
    w13: Weight,
    w2: Weight,
    routing: Routing,
    options: tuple[Any, ...],
    block: tuple[Any, ...],
    precision: Precision = None,
) -> tuple[Tensor, Tensor]:
    """`moe`'s result, and its FP32 logits, which have a gradient too."""
    hidden, w13, w2, block, training = narrowed(hidden, w13, w2, block, precision, any_autocast())
    check_moe(hidden, router_weight, w13, w2, routing._arguments, options, None, block)
    invariant = bool(block and block[BATCH_INVARIANT])
    if wide := _wide(hidden):
        logits = apply(SharingRouterGemm, hidden, router_weight, torch.float32, invariant, *wide)
        choice = select_experts(logits, routing)
        return _experts_with_gradients(
            hidden, w13, w2, *choice, options, None, block, training, *wide
        ), logits
    logits = dsv3_router_gemm(hidden, router_weight, torch.float32, batch_invariant=invariant)
    choice = select_experts(logits, routing)
    return _experts(hidden, w13, w2, *choice, options, None, None, block, training), logits
