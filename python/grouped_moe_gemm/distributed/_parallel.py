"""`fused_experts` with its weights spread over the ranks of a process group."""

import math
from typing import Any

import torch
from torch import Tensor

from .._activations import describe_activation
from .._autograd.common import wants_gradient
from .._autograd.function import apply, refuse_tangents, transforms_active
from .._autograd.no_gradient import mark_written, without_gradient
from .._runtime.arguments import Layer
from .._weights import Weight
from ._agreement import Gradients, agree, refuse
from ._call import Call, call_of, check_call, workspace_for
from ._exchange import Destinations, Exchange, Replicated, Sharded, local_map, totals_of
from ._gradients import ParallelExperts
from ._group import Group, ProcessGroup
from ._local import as_multiplied, parts_of, result_term, run_call
from ._placement import require_int, share


def expert_parallel(
    hidden: Tensor,
    w13: Weight,
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    num_experts: int,
    tokens: str,
    group: ProcessGroup = None,
    **options: Any,
) -> Tensor:
    """`fused_experts` for this rank's tokens, where each rank holds some of the experts.

    Every rank of the group must make the call, and run backward through it if any rank does.

    Args:
        hidden: BF16 or FP16 [..., H], or E4M3 with `hidden_scale`.
        w13: this rank's experts, `local_experts(num_experts)`, in any format.
        w2: likewise.
        topk_weights: [..., k].
        topk_ids: [..., k], counted over the experts of all ranks.
        num_experts: the number of experts of all ranks.
        tokens: "replicated" if every rank has the same tokens, routing and loss. "sharded" if
            each has its own, of any number.
        group: None means the default group.
        options: those of `fused_experts`. Biases and `lora` are those of this rank's experts. An
            `expert_map` leads from an id to an expert's number among those of all ranks. Every
            rank has the whole `shared` expert, and runs it on its own tokens.
    """
    arguments = hidden, w13, w2, topk_weights, topk_ids
    return _eagerly(group, arguments, options, tokens, (num_experts,))


def tensor_parallel(
    hidden: Tensor,
    w13: Weight,
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    group: ProcessGroup = None,
    **options: Any,
) -> Tensor:
    """`fused_experts`, where each rank holds a part of every expert, from `slice_intermediate`.

    Every rank of the group must make the call with the same tokens and routing, and run backward
    through it from the same loss if any rank does. The options are those of `fused_experts`, but
    for `lora`. Only rank 0 has a `w2_bias`, and `shared` is this rank's part, from
    `slice_shared_expert`.
    """
    return _eagerly(group, (hidden, w13, w2, topk_weights, topk_ids), options, "replicated", ())


def _eagerly(*call: Any) -> Tensor:
    """torch.compile breaks its graph here. As a decorator, `disable` would slow the import."""
    return (torch.compiler.disable(_run) if torch.compiler.is_compiling() else _run)(*call)


def _check_placement(layer: Layer, group: Group, split: tuple[int, ...]) -> None:
    group.check_device("hidden", layer.hidden)
    if split:
        require_int("num_experts", split[0], 0)
        held = share(split[0], group.rank, group.size)
        if layer.w13.shape[:1] != (len(held),):
            raise ValueError(
                f"w13: must hold the {len(held)} experts that local_experts({split[0]}) gives "
                f"rank {group.rank} of {group.size}; got shape {list(layer.w13.shape)}"
            )
    elif layer.w2_bias is not None and group.rank > 0:
        raise ValueError(
            f"w2_bias: must be None except on rank 0, so that it is added once; "
            f"got a tensor on rank {group.rank}"
        )


def _describe_shared(call: Call, whole: bool) -> str:
    if call.shared_width is None:
        return "None"
    width = f" of S = {call.shared_width}" if whole else ""
    return f"an expert{width} {'without' if call.block.shared_gate is None else 'with'} a gate"


def _facts(call: Call, tokens: str, split: tuple[int, ...]) -> list[tuple[str, str]]:
    """What must be alike on all ranks. The first two settle which others there are."""
    layer, scale = call.layer, call.hidden_scale
    *leading, width = layer.hidden.shape
    facts = [
        ("the function", "expert_parallel" if split else "tensor_parallel"),
        ("tokens", tokens),
        ("hidden", f"{layer.hidden.dtype} in {layer.hidden.device.type} memory"),
        ("hidden", f"H = {width}"),
        ("topk_ids", f"k = {layer.topk_ids.shape[-1]}"),
        ("num_experts", str(split[0])) if split else ("w13", f"E = {len(layer.w13)}"),
        ("activation", describe_activation(layer.activation, *layer.activation_parameters)),
        ("apply_router_weight_on_input", str(bool(layer.apply_router_weight_on_input))),
        ("shared", _describe_shared(call, bool(split))),
        ("batch_invariant", str(call.block.batch_invariant)),
        ("precision", "fp8" if call.training.fp8 else "None"),
        ("hidden_scale", "None" if scale is None else f"shape [..., {scale.shape[-1]}]"),
    ]
    if tokens == "replicated":
        facts.append(("hidden", f"{math.prod(leading)} tokens"))
    return facts


def _infer(exchange: Exchange, call: Call, workspace: Tensor) -> Tensor:
    """The FP32 result."""
    main, apart = parts_of(call, exchange.slices_shared)
    local = as_multiplied(exchange.dispatch(main))
    if isinstance(exchange, Sharded) or call.training.fp8:  # not the call that was checked
        workspace = workspace_for(local, workspace)
    terms, shared_terms = {"result": result_term(run_call(local, workspace), local, workspace)}, {}
    if apart is not None:
        apart, workspace = as_multiplied(apart), workspace_for(apart, workspace)
        shared_terms["result"] = result_term(run_call(apart, workspace), apart, workspace)
    return totals_of(exchange, terms, shared_terms)["result"]


def _run(
    process_group: ProcessGroup,
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    tokens: str,
    split: tuple[int, ...],
) -> Tensor:
    """`split` holds the number of experts where ranks hold whole experts, and is else empty."""
    group, sharded = Group(process_group), tokens != "replicated"
    # Comparing calls makes the host wait, so it is left out where nothing else does.
    compares, messages = sharded or group.runs_on_host, group.message_device(arguments[0])
    out, offered = options.get("out"), options.get("workspace")
    records = out is None and options.get("hidden_scale") is None and torch.is_grad_enabled()
    try:
        if tokens not in ("replicated", "sharded"):
            raise ValueError(f'tokens: must be "replicated" or "sharded"; got {tokens!r}')
        if not split and (lora := options.get("lora")) is not None:
            raise ValueError(
                "lora: must be None in tensor_parallel, which does not sum adapters' gradients "
                f"over the ranks (use expert_parallel); got {type(lora).__name__}"
            )
        call = call_of(arguments, options)
        refuse_tangents(*call.arguments, out)
        layer, hidden = call.layer, call.layer.hidden
        _check_placement(layer, group, split)
        result = call.new_result() if out is None else out
        may_grow = sharded or records
        workspace = workspace_for(call, offered) if may_grow or offered is None else offered
        check_call(call, workspace, result)
        destinations = Destinations(layer, split[0], group.size) if sharded else None
    except Exception as error:
        if compares:
            refuse(group, messages, error)
        raise

    inputs = call.arguments, [hidden], [layer.topk_weights]
    wanted = Gradients(*[records and wants_gradient(*some) for some in inputs])
    if compares:
        counts = None if destinations is None else destinations.counts
        facts = _facts(call, tokens, split)
        anywhere, received = agree(group, messages, facts, records, wanted, counts)
    exchange: Exchange
    if destinations is not None:
        exchange = Sharded(group, destinations, received)
    else:
        exchange = Replicated(group, not split, call.block.batch_invariant)
        # With no word from the other ranks, assume that they want everything.
        anywhere = Gradients(records, records, records)
        if split:
            expert_map = local_map(layer.expert_map, split[0], group, hidden.device)
            call = call.with_layer(expert_map=expert_map)

    if anywhere.some:
        del result, workspace  # a training pass has buffers of its own
        anchor = None if wanted.some else hidden.new_empty(0, requires_grad=True)
        masters, fp8 = call.training
        fields = *call.layer, *call.block, *masters
        return apply(ParallelExperts, exchange, anywhere, offered, fp8, anchor, *fields)
    with torch.no_grad():
        result.copy_(_infer(exchange, call, workspace).view(hidden.shape))
    if transforms_active():
        mark_written([result], call.arguments)
    elif out is None:  # FP8 input has no gradient
        return without_gradient(result, *call.arguments)
    return result
