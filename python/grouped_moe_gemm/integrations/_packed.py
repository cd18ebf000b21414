"""Keeps quantised experts, and routing in FP32, as the state of a transformers model."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._casting import Conversion, sparing
from .._storage import with_own_storage
from .._weights import QuantizedWeight
from .._weights.state import register_packed
from .._weights.tensor import PackedParameter, is_packed, local_of
from ._export import projections_of
from ._extension import Extension, extend
from ._outline import PLAIN
from ._plan import is_experts
from ._resuming import take_checkpoint_names
from ._saving import checkpoint_of


def install(
    model: Any, weights: dict[str, QuantizedWeight], shard: Callable[[Tensor], Any] | None = None
) -> None:
    """Puts `weights` in place of the parameters that they name; one that is given twice is tied.

    Each goes to the device of a parameter that has memory, and `shard` makes a DTensor of it. This
    also makes `model`, and each model inside it, safe to cast, save and resume.
    """
    parameters: dict[QuantizedWeight, nn.Parameter] = {}
    for key, weight in weights.items():
        path, _, name = key.rpartition(".")
        experts = model.get_submodule(path)
        if weight not in parameters:
            old = getattr(experts, name, None)
            held = weight if old is None or old.is_meta else weight.to(old.device)
            if name == "gate_up_proj" and experts.is_concatenated:
                held = held._in_halves()
            new = PackedParameter(held, model.dtype, experts.is_transposed)
            parameters[weight] = nn.Parameter(shard(new), False) if shard else new
        register_packed(experts, name, parameters[weight])
    for tensor in (*model.parameters(), *model.buffers()):
        # transformers' converters leave the pieces of a split tensor in one storage.
        plain = type(tensor) in PLAIN and tensor.is_contiguous()
        if plain and tensor.nbytes < tensor.untyped_storage().nbytes():
            tensor.data = with_own_storage(tensor)
    _spare_routing(model)
    for part in model.modules():
        if hasattr(part, "save_pretrained") and any(map(is_experts, part.modules())):
            hooks = (one.hook for one in part._load_state_dict_pre_hooks.values())
            if take_checkpoint_names not in hooks:
                part.register_load_state_dict_pre_hook(take_checkpoint_names)
            if any(map(is_packed, part.parameters())):
                extend(part, PackedModel)


def _spare_routing(model: nn.Module) -> None:
    """Finds the FP32 biases and scales beside each experts module."""
    for block in [one for one in model.modules() if any(map(is_experts, one.children()))]:
        for module in block.modules():
            own = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
            names = [name for name, tensor in own if tensor.dtype == torch.float32]
            if "weight" in names:  # a linear layer's bias must keep its weight's type
                names = [name for name in names if name != "bias"]
            if names := [name for name in names if re.search("bias|scale", name)]:
                extend(module, Fp32Routing)
                vars(module)["_fp32_routing"] = names


class Fp32Routing(Extension):
    """A module whose tensors named in `_fp32_routing` stay FP32 when it is cast."""

    _fp32_routing: list[str]

    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        spared = (getattr(self, name) for name in self._fp32_routing)
        return super()._apply(sparing(fn, spared), recurse)


class PackedModel(Extension):
    """A transformers model that has packed experts."""

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        """As transformers', with the experts in a standard quantised format."""
        model: Any = self
        save = super().save_pretrained  # type: ignore[misc]
        if getattr(self, "_hf_peft_config_loaded", False):  # only adapters are written
            return save(*args, **kwargs)
        call = inspect.signature(save).bind(*args, **kwargs)
        call.apply_defaults()
        state, original = call.arguments["state_dict"], call.arguments["save_original_format"]
        tensors, scheme = checkpoint_of(
            self, self.state_dict() if state is None else state, original
        )
        call.arguments.update(state_dict=tensors, save_original_format=False)
        if scheme is None:
            return save(*call.args, **call.kwargs)
        model.config.quantization_config = scheme
        try:
            return save(*call.args, **call.kwargs)
        finally:
            del model.config.quantization_config

    def get_memory_footprint(self, return_buffers: bool = True) -> int:
        """As transformers', with packed experts at the bytes that they take on this rank."""
        size = super().get_memory_footprint(return_buffers)  # type: ignore[misc]
        for one in self.parameters():
            if is_packed(one):
                size += sum(part.nbytes for part in local_of(one).parts.values()) - one.nbytes
        return size

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if state.get("save_pretrained") is Packed:
            del self.save_pretrained
            _unwrap(self)


# What follows opens the models that version 0.1.0 pickled.


class Packed(nn.Module):
    """A child of an experts module, which held a weight as its `quantized`."""


def _SaveAdaptersOnly(model: nn.Module) -> type:
    """Called with a model that is about to get its state. The result marks that state."""
    extend(model, PackedModel)
    return Packed


def _unwrap(model: Any) -> None:
    weights = {}
    for key, experts in projections_of(model).items():
        if (name := key.rpartition(".")[2]) in vars(experts):
            weights[key] = vars(experts).pop(name).quantized
            delattr(experts, "packed_w2" if name == "down_proj" else "packed_w13")
    install(model, weights)
