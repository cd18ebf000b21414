"""One rank's call of the layer, which is checked in full before any rank sends a token."""

from typing import Any

import torch
from torch import Tensor
from torch.func import debug_unwrap

from .. import ops
from .._activations import activation_arguments
from .._autograd.common import any_autocast, autocast
from .._autograd.function import transforms_active
from .._autograd.layer import is_too_small, sizes_of
from .._fp16 import Term, term_of
from .._moe import _fused_experts, fused_experts
from .._runtime.arguments import Layer
from .._runtime.library import checks_of, refused_layout, require_tensor
from .._shared import check_interleavable
from .._weights import operand_of

_check = checks_of("fused_experts_out")
_DEFAULTS: dict[str, Any] = fused_experts.__kwdefaults__ or {}
_LAST_FIELDS = Layer._fields[Layer._fields.index("w13_bias") :]  # options that pass as they are


def layer_of(arguments: tuple[Any, ...], options: dict[str, Any]) -> Layer:
    """From `fused_experts`'s positional arguments and its options, after autocast."""
    if unknown := [name for name in options if name not in _DEFAULTS]:
        raise TypeError(f"options: must be those of fused_experts; got {', '.join(unknown)}")
    hidden, w13, w2, topk_weights, topk_ids = arguments
    options = _DEFAULTS | options
    require_tensor("hidden", hidden)
    require_tensor("topk_weights", topk_weights)
    require_tensor("topk_ids", topk_ids)
    for name in ("w13_bias", "w2_bias", "expert_map", "out", "workspace"):
        if options[name] is not None:
            require_tensor(name, options[name])
    if options["out"] is None and any_autocast():
        hidden, w13, w2 = autocast(hidden, w13, w2)
    if options["interleaved"]:
        check_interleavable(w13)
    return Layer._make((
        hidden, *operand_of("w13", w13), *operand_of("w2", w2), topk_weights, topk_ids,
        *activation_arguments(options["activation"]), *[options[name] for name in _LAST_FIELDS],
    ))  # fmt: skip


def workspace_for(layer: Layer, offered: Tensor | None) -> Tensor:
    """`offered`, or new memory if it is absent or too small."""
    size = ops.moe_workspace_bytes(*sizes_of(layer)[:4], 0)
    if offered is None or is_too_small(offered, size, layer.hidden.device):
        return layer.hidden.new_empty(size, dtype=torch.uint8)
    return offered


def check_layer(layer: Layer, workspace: Tensor, out: Tensor) -> None:
    given: list[Any] = [*layer, workspace, out]
    if transforms_active():  # whose wrappers have no addresses
        given = [debug_unwrap(x) if isinstance(x, Tensor) else x for x in given]
    try:
        _check(*given)
    except ValueError as error:
        if refused_layout(error) is None:
            raise


def plain_if_empty(layer: Layer) -> Layer:
    """A rank that holds no weights needs the kernels of no quantised format."""
    if layer.w13.numel() or layer.w2.numel():
        return layer
    _, _, width, intermediate, rows, experts = sizes_of(layer)
    shapes = {"w13": (experts, rows, width), "w2": (experts, width, intermediate)}
    changes: dict[str, Any] = {"quantize_activations": None}
    for name, shape in shapes.items():
        if getattr(layer, name).dtype != layer.hidden.dtype:
            changes |= {f"{name}_scale": None, f"{name}_row_scale": None}
            changes[name] = layer.hidden.new_empty(shape)
    return layer._replace(**changes)


def run_layer(layer: Layer, workspace: Tensor) -> Tensor:
    result = layer.hidden.new_empty(layer.hidden.shape)
    _fused_experts(False, *layer, workspace, result)
    return result


def result_term(result: Tensor, layer: Layer, workspace: Tensor | None = None) -> Term:
    """This rank's `result` as a term of the ranks' sum, for which it need not fit FP16."""
    if result.dtype is not torch.float16:
        return Term(result)

    def again(ids: Tensor, scale: float) -> Tensor:
        weights = layer.topk_weights.float()
        if not layer.apply_router_weight_on_input:
            few = layer._replace(topk_weights=weights * scale, topk_ids=ids)
            return run_layer(few, workspace_for(few, None) if workspace is None else workspace)
        # The weights cannot scale the result. So each slot becomes a token, with its weighted x.
        shape = *result.shape[:-1], ids.shape[-1], 1
        slots = layer._replace(
            hidden=(layer.hidden[..., None, :] * weights.reshape(shape)).half(),
            topk_weights=weights.new_full(shape, scale),
            topk_ids=ids.reshape(shape),
            apply_router_weight_on_input=False,
        )
        return run_layer(slots, workspace_for(slots, workspace)).sum(-2, dtype=result.dtype)

    return term_of(result, layer.topk_ids, again)
