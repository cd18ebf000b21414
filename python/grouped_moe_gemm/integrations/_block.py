"""Runs a transformers MoE block as one `fused_moe` call, while that is the same computation."""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from .._activations import RawActivation, activation_arguments
from .._autograd.common import any_autocast
from .._autograd.function import transforms_active
from .._casting import Conversion
from .._linear_experts.stacked import stack_in_place
from .._moe import moe, moe_and_logits
from .._routing import Routing
from .._runtime.arguments import NO_LORA
from .._weights import operand_of
from ._adapters import fused_activation
from ._block_fit import Recipe, recipe_for
from ._experts import HALVES, NAME, operands_of
from ._extension import Extension, extend, original_class
from ._halves import joined, moe_with_halves
from ._outline import PLAIN, has_global_hooks, is_intact, member, outline_of
from ._plan import is_experts


def fuse_blocks(model: nn.Module) -> None:
    """Takes over the blocks that pass the check."""
    for block in model.modules():
        if recipe := _checked(block):
            extend(block, FusedBlock)
            vars(block)["_recipe"] = recipe
            _join(_halves_of(block))


def _checked(block: nn.Module) -> Recipe | None:
    experts = block._modules.get("experts")
    if experts is None or not is_experts(experts):  # as where an adapter wraps them
        return None
    return recipe_for(outline_of(block, original_class(block)))


def _halves_of(block: Any) -> list[Any]:
    """The shared expert's gate and up, if they are two ordinary parameters of one kind."""
    with suppress(AttributeError, ValueError):  # there are none, or they have been replaced
        gate, up = (member(block, path) for path in block._recipe.parts.shared_w13)
        alike = (gate.shape, gate.dtype, gate.device) == (up.shape, up.dtype, up.device)
        if alike and gate is not up and type(gate) is type(up) is nn.Parameter:
            return [gate, up]
    return []


def _join(halves: list[Any]) -> None:
    if not any(half.is_cpu and half.is_shared() for half in halves):  # with other processes
        stack_in_place(halves)


def _is_recording() -> bool:
    """Whether the model's caller wants router logits. transformers' hooks stay once it has."""
    from transformers.utils import output_capturing

    collector = getattr(output_capturing, "_active_collector", None)
    return collector is None or "router_logits" in (collector.get() or ())


def _suits(block: Any, recipe: Recipe, hidden: Any) -> bool:
    """Whether the kernels take these types as they are. An FP32 input would have to be rounded."""
    if type(hidden) not in PLAIN or hidden.dtype not in HALVES or hidden.dim() != 3:
        return False
    dtype, device, parts = hidden.dtype, hidden.device.type, recipe.parts
    casts = any_autocast() and torch.is_autocast_enabled(device)
    if casts and torch.get_autocast_dtype(device) != dtype:
        return False
    for path in (parts.weight, parts.logit_bias, parts.selection_bias, parts.shared_gate):
        if path and member(block, path).dtype not in (dtype, torch.float32):
            return False
    return all(
        not p or member(block, p).dtype == dtype for p in (*parts.shared_w13, parts.shared_w2)
    )


class FusedBlock(Extension):
    """A block with a `Recipe`. Each call looks whether that still holds."""

    _recipe: Recipe | None
    experts: Any

    def _activation(self) -> RawActivation | None:
        """None where the block has to run its own code."""
        recipe = self._recipe
        if recipe is None or has_global_hooks() or (recipe.returns_pair and self._forward_hooks):
            return None
        if not is_intact(self, recipe.outline, recipe.may_train, recipe.parts.weight[0]):
            return None
        experts = self.experts
        if experts.config._experts_implementation != NAME:
            return None
        if (found := fused_activation(experts)) is None:
            return None
        interleaved = experts.has_gate and not experts.is_concatenated
        activation, shared = activation_arguments(found), recipe.shared_activation
        return activation if shared is None or (shared == activation and not interleaved) else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        recipe: Any = self._recipe
        activation = self._activation()
        if (
            activation is None
            or len(args) != 1
            or any(name not in recipe.unused for name in kwargs)
            or not _suits(self, recipe, args[0])
        ):
            return super().forward(*args, **kwargs)
        out = _fused(self, recipe, activation, args[0])
        return (out, None) if recipe.returns_pair else out

    def extra_repr(self) -> str:
        return f"fused_moe={self._activation() is not None}"

    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        before = [half.data_ptr() for half in _halves_of(self)]
        super()._apply(fn, recurse)
        if [half.data_ptr() for half in _halves_of(self)] != before:
            _join(_halves_of(self))
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedBlock":
        other = memo[id(self)] = object.__new__(type(self))
        vars(other).update(copy.deepcopy(self.__getstate__(), memo), _recipe=self._recipe)
        _join(_halves_of(other))
        return other

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_recipe": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Another version of transformers may open the pickle, so the block is checked again."""
        super().__setstate__(state)
        self._recipe = _checked(self)


def _fused(block: Any, recipe: Recipe, activation: RawActivation, hidden: Tensor) -> Tensor:
    parts, routing, experts = recipe.parts, recipe.routing, block.experts
    weight, logit_bias = member(block, parts.weight), member(block, parts.logit_bias)
    if parts.logit_bias or parts.selection_bias:
        bias = member(block, parts.selection_bias)
        routing = Routing(
            routing.top_k, routing.scoring, routing.renormalize, routing.scale, routing.num_groups,
            routing.top_groups, None if bias is None else bias.flatten(), logit_bias,
        )  # fmt: skip
    w13, w2, *biases = operands_of(experts, hidden.dtype)
    interleaved = experts.has_gate and not experts.is_concatenated
    quantize = getattr(experts, "quantize_activations", False)
    options = *activation, *biases, interleaved, False, None, quantize
    router = getattr(block, parts.weight[0])
    # A checkpoint's second pass records nothing, but has to save the tensors that the first did.
    with_logits = torch.is_grad_enabled() or (bool(router._forward_hooks) and _is_recording())

    shared: tuple[Any, ...] = ()
    if parts.shared_w2:
        first = [member(block, path) for path in parts.shared_w13]
        down, gate = member(block, parts.shared_w2)[None], member(block, parts.shared_gate)
        gate = None if gate is None else gate[0]
        compiled = torch.compiler.is_dynamo_compiling() and not transforms_active()
        if compiled and len(first) == 2 and not with_logits:
            layer = hidden, weight, *operand_of("w13", w13), *operand_of("w2", w2)
            return moe_with_halves(*first, down, gate, *layer, *routing.raw_arguments, *options)
        whole = joined(*first) if len(first) == 2 else first[0][None]
        shared = whole, None, None, down, None, None, gate, False, *NO_LORA
    if not with_logits:
        return moe(hidden, weight, w13, w2, routing.raw_arguments, options, shared)

    out, logits = moe_and_logits(hidden, weight, w13, w2, routing, options, shared)
    for record in router._forward_hooks.values():
        biased = logits if logit_bias is None else logits + logit_bias
        record(router, (hidden,), (None,) * recipe.logits_place + (biased.flatten(0, 1),))
    return out
