"""One rank's call of the layer, which is checked in full before any rank sends a token."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import debug_unwrap

from .. import ops
from .._activations import ACTIVATIONS, activation_arguments
from .._autograd.common import any_autocast
from .._autograd.function import transforms_active
from .._autograd.layer import offered_or_new, sizes_of
from .._layer_checks import result_dtype
from .._moe import fused_experts
from .._precision import Training, narrowed
from .._runtime.arguments import LORA, Block, Layer, lora_ranks
from .._runtime.library import check_but_layouts, checks_of, require_tensor
from .._shared import block_of, check_interleavable
from .._weights import operand_of

_check = checks_of("fused_experts_out")
_PLAIN = (
    "w13_bias", "w2_bias", "interleaved", "apply_router_weight_on_input", "expert_map",
    "quantize_activations",
)  # fmt: skip
# Listed here, so that an option that `fused_experts` gains is refused until it is honoured.
_OPTIONS = (
    "activation", *_PLAIN, "shared", "batch_invariant", "hidden_scale", "out_dtype", "lora",
    "precision", "out", "workspace",
)  # fmt: skip
_DEFAULTS: dict[str, Any] = fused_experts.__kwdefaults__ or {}


class Call(NamedTuple):
    """The arguments of `fused_experts_out`, less its buffers, and how they are trained."""

    layer: Layer
    block: Block
    hidden_scale: Tensor | None = None
    training: Training = Training()

    @property
    def arguments(self) -> tuple[Any, ...]:
        return *self.layer, *self.block, self.hidden_scale

    @property
    def dtype(self) -> torch.dtype:
        """The result's."""
        return self.layer.hidden.dtype if self.hidden_scale is None else torch.bfloat16

    @property
    def lora(self) -> tuple[Any, ...]:
        return tuple(self.block)[LORA]

    @property
    def shared_width(self) -> int | None:
        """S, or None without a shared expert."""
        if (w13 := self.block.shared_w13) is None:
            return None
        return w13.shape[1] // (2 if ACTIVATIONS[self.layer.activation].gated else 1)

    def with_layer(self, **fields: Any) -> "Call":
        return self._replace(layer=self.layer._replace(**fields))

    def new_result(self) -> Tensor:
        return self.layer.hidden.new_empty(self.layer.hidden.shape, dtype=self.dtype)


def call_of(arguments: tuple[Any, ...], options: dict[str, Any]) -> Call:
    """From `fused_experts`'s positional arguments and its options, after autocast."""
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise TypeError(f"options: must be among {', '.join(_OPTIONS)}; got {', '.join(unknown)}")
    hidden, w13, w2, topk_weights, topk_ids = arguments
    options = _DEFAULTS | options
    require_tensor("hidden", hidden)
    require_tensor("topk_weights", topk_weights)
    require_tensor("topk_ids", topk_ids)
    for name in ("w13_bias", "w2_bias", "expert_map", "out", "workspace"):
        if options[name] is not None:
            require_tensor(name, options[name])
    out, scale = options["out"], options["hidden_scale"]
    lora, precision = options["lora"], options["precision"]
    block = block_of(options["shared"], options["batch_invariant"], options["interleaved"], lora)
    autocasts, training = out is None and scale is None and any_autocast(), None
    if autocasts or lora is not None or precision is not None:
        hidden, w13, w2, block, training = narrowed(
            hidden, w13, w2, block, precision, autocasts, scale
        )
    dtype = result_dtype(hidden, scale, options["out_dtype"], out)
    if scale is not None and (dtype if out is None else out.dtype) is torch.float16:
        raise ValueError(
            f"{'out_dtype:' if out is None else 'out: dtype'} must be torch.bfloat16 where there "
            "is a hidden_scale, since a rank's part may not fit FP16; got torch.float16"
        )
    if options["interleaved"]:
        check_interleavable(w13)
    layer = Layer._make((
        hidden, *operand_of("w13", w13), *operand_of("w2", w2), topk_weights, topk_ids,
        *activation_arguments(options["activation"]), *[options[name] for name in _PLAIN],
    ))  # fmt: skip
    return Call(layer, Block(*block), scale, training or Training())


def workspace_for(call: Call, offered: Tensor | None) -> Tensor:
    rank = max(lora_ranks(call.lora))
    size = ops.moe_workspace_bytes(*sizes_of(call.layer)[:4], 0, call.shared_width, rank)
    return offered_or_new(offered, size, call.layer.hidden)


def check_call(call: Call, workspace: Tensor, out: Tensor) -> None:
    given: list[Any] = [*call.layer, workspace, out, *call.block, call.hidden_scale]
    if transforms_active():  # whose wrappers have no addresses
        given = [debug_unwrap(x) if isinstance(x, Tensor) else x for x in given]
    check_but_layouts(_check, *given)
