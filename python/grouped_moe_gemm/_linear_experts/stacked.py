"""`fused_experts` over separate parameters that lie one after another in memory.

The operators take the parameters themselves, so autograd watches and serves each of them. Their
lists are w13's (gate and up of each expert in turn), w2's, and the two biases', which may be empty.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._activations import activation_arguments
from .._autograd.common import in_places, refuse_second_order, wants_gradient
from .._autograd.function import apply, refuse_tangents, transforms_active
from .._autograd.layer import layer_gradients, saving_forward
from .._moe import fused_experts
from .._runtime.arguments import ADAPTERS, DIFFERENTIABLE, NO_LORA
from .._runtime.library import opaque_op, unrecorded
from .._storage import buffer_of, with_own_storage

_LAYER = (
    "str activation, Tensor hidden, Tensor topk_weights, Tensor topk_ids, Tensor[] w13, "
    "Tensor[] w2, Tensor[] w13_bias, Tensor[] w2_bias"
)


def _are_stacked(parts: Sequence[Tensor]) -> bool:
    first = parts[0]
    start, size, buffer = first.data_ptr(), first.nbytes, buffer_of(first)
    return 0 <= start - buffer.data_ptr() <= buffer.nbytes() - len(parts) * size and all(
        part.data_ptr() == start + i * size and part.is_contiguous() for i, part in enumerate(parts)
    )


def stack_in_place(parameters: Sequence[Tensor]) -> None:
    """Re-points parameters of one shape at parts of one buffer, unless they are such already."""
    if not parameters or parameters[0].is_meta or _are_stacked(parameters):
        return
    if len(set(map(id, parameters))) < len(parameters):
        raise ValueError("experts: each projection must have its own parameters; got tied ones")
    if parameters[0].is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "experts: their parameters must be stacked by a call outside a CUDA graph first; "
            "got a first call during capture"
        )
    # A first call in inference mode must not bar later training.
    with torch.inference_mode(parameters[0].is_inference()), torch.no_grad(), unrecorded():
        for parameter, view in zip(parameters, torch.stack(list(parameters)), strict=True):
            parameter.data = with_own_storage(view)


def _stack_shape(parts: Sequence[Tensor], experts: int) -> tuple[int, ...]:
    rows, *columns = parts[0].shape
    return experts, len(parts) // experts * rows, *columns


def _stack(parts: Sequence[Tensor], experts: int) -> Tensor:
    """A view, or a copy if they lie apart, as they do after saved tensors have been offloaded."""
    first: Any = parts[0]
    shape = _stack_shape(parts, experts)
    if not _are_stacked(parts):
        return torch.stack([part.detach() for part in parts]).view(shape)
    buffer = buffer_of(first)
    offset = (first.data_ptr() - buffer.data_ptr()) // first.element_size()
    return first.new_empty(0).set_(buffer, offset, shape)


def _stacks(hidden: Tensor, lists: Sequence[list[Tensor]]) -> list[Any]:
    """The cast is autocast's: without it the weights have `hidden`'s type already."""
    experts = len(lists[1])
    weights = [_stack(parts, experts).to(hidden.dtype) for parts in lists[:2]]
    return [*weights, *(_stack(parts, experts) if parts else None for parts in lists[2:])]


def _raw_layer(
    activation: str, hidden: Tensor, weights: Tensor, ids: Tensor, *lists: list[Tensor]
) -> tuple[Any, ...]:
    w13, w2, *biases = _stacks(hidden, lists)
    options = *activation_arguments(activation), *biases, False, False, None, None
    return hidden, w13, None, None, w2, None, None, weights, ids, *options


def _plain(
    activation: str, hidden: Tensor, weights: Tensor, ids: Tensor, *lists: list[Tensor]
) -> Tensor:
    w13, w2, w13_bias, w2_bias = _stacks(hidden, lists)
    return fused_experts(
        hidden, w13, w2, weights, ids, activation=activation, w13_bias=w13_bias, w2_bias=w2_bias,
        out=hidden.new_empty(hidden.shape),
    )  # fmt: skip


def _new_saving_results(
    activation: str, hidden: Tensor, weights: Tensor, ids: Tensor, w13: list[Tensor], *_: Any
) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), hidden.new_empty(ids.numel(), 2 * w13[0].shape[0])


def _new_gradients(
    wanted: list[bool], gradient: Tensor, preactivation: Tensor, *layer: Any
) -> list[Tensor]:
    _, hidden, weights, _, *lists = layer
    stacks = [(parts[0], _stack_shape(parts, len(lists[1]))) if parts else None for parts in lists]
    forms: list[Any] = [(hidden, hidden.shape), *stacks[:2], (weights, weights.shape), *stacks[2:]]
    return [form[0].new_empty(form[1]) for form, want in zip(forms, wanted, strict=True) if want]


def _gradients(
    wanted: list[bool], gradient: Tensor, preactivation: Tensor, *layer: Any
) -> list[Tensor]:
    _, hidden, weights, _, w13, w2, w13_bias, w2_bias = layer
    inputs = [hidden], w13, w2, [weights], w13_bias, w2_bias
    dtypes = [parts[0].dtype for parts, want in zip(inputs, wanted, strict=True) if want]
    in_fp32 = [name in ("w13", "w2") and w2[0].dtype is torch.float32 for name in DIFFERENTIABLE]
    wanted = [*wanted, *[False] * len(ADAPTERS)]
    rest = *_raw_layer(*layer), *NO_LORA, False, None
    found = layer_gradients(wanted, in_fp32, gradient, preactivation, *rest)
    return [result.to(dtype) for result, dtype in zip(found, dtypes, strict=True)]


_plain_forward = opaque_op(
    f"_stacked_experts({_LAYER}) -> Tensor",
    _plain,
    lambda activation, hidden, *_: hidden.new_empty(hidden.shape),
)
_saving_forward = opaque_op(
    f"_stacked_experts_saving({_LAYER}) -> (Tensor, Tensor)",
    lambda *layer: saving_forward(*_raw_layer(*layer)),
    _new_saving_results,
)
_backward = opaque_op(
    f"_stacked_experts_gradients(bool[] wanted, Tensor gradient, Tensor preactivation, {_LAYER}) "
    "-> Tensor[]",
    _gradients,
    _new_gradients,
)


def _split(items: Sequence[Any], counts: tuple[int, ...]) -> list[list[Any]]:
    return [list(items[sum(counts[:i]) : sum(counts[: i + 1])]) for i in range(len(counts))]


class _StackedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: str, counts: tuple[int, ...], *tensors: Tensor) -> Tensor:
        out, preactivation = _saving_forward(activation, *tensors[:3], *_split(tensors[3:], counts))
        ctx.save_for_backward(preactivation, *tensors)
        ctx.activation, ctx.counts = activation, counts
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order(gradient)
        preactivation, hidden, weights, ids, *parameters = ctx.saved_tensors
        needs = ctx.needs_input_grad[2:]
        lists, trained = _split(parameters, ctx.counts), _split(needs[3:], ctx.counts)
        stacks = [any(flags) for flags in trained]
        wanted = [needs[0], *stacks[:2], needs[1], *stacks[2:]]
        found = _backward(
            wanted, gradient, preactivation, ctx.activation, hidden, weights, ids, *lists
        )
        for_hidden, for_w13, for_w2, for_weights, *for_biases = in_places(found, wanted)
        views: list[Tensor | None] = []
        for stack, parts, flags in zip((for_w13, for_w2, *for_biases), lists, trained, strict=True):
            if stack is None:
                views += [None] * len(parts)
            else:  # dense views that nothing else holds, which autograd takes without a copy
                each = stack.view(len(parts), *parts[0].shape).unbind()
                views += [view if flag else None for view, flag in zip(each, flags, strict=True)]
        return None, None, for_hidden, for_weights, None, *views


def stacked_experts(
    activation: str, hidden: Tensor, weights: Tensor, ids: Tensor, lists: Sequence[list[Tensor]]
) -> Tensor:
    parameters = [parameter for parts in lists for parameter in parts]
    records = torch.is_grad_enabled() and wants_gradient(hidden, weights, *parameters)
    if records or transforms_active():
        counts = tuple(len(parts) for parts in lists)
        return apply(_StackedExperts, activation, counts, hidden, weights, ids, *parameters)
    refuse_tangents(hidden, weights, *parameters)
    return _plain_forward(activation, hidden, weights, ids, *lists)
