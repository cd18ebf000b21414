"""Keeps quantised experts inside a transformers model."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._weights import QuantizedWeight


class Packed(nn.Module):
    """Stands where an experts module had a parameter. It follows the model's device only.

    Its tensors are not buffers: casts would spoil the scales, and DistributedDataParallel would
    broadcast every expert at every step.
    """

    def __init__(self, quantized: QuantizedWeight) -> None:
        super().__init__()
        self._hold(quantized)

    def _hold(self, quantized: QuantizedWeight) -> None:
        self.quantized = quantized
        for part in quantized.raw_arguments:
            if part is not None:
                # Or torch.compile's CUDA graphs would copy it, as an input, before each replay.
                torch._dynamo.mark_static_address(part, guard=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Packed":
        device = fn(torch.empty(0, dtype=torch.uint8, device=self.quantized.device)).device
        if device != self.quantized.device:
            self._hold(self.quantized.to(device))
        return self

    def extra_repr(self) -> str:
        return repr(self.quantized)


def install(experts: nn.Module, name: str, weight: QuantizedWeight) -> None:
    """Replaces the parameter `name`."""
    delattr(experts, name)
    holder = Packed(weight)
    # As a child it has another name, since PEFT tries to wrap every module called "down_proj".
    experts.add_module("packed_w2" if name == "down_proj" else "packed_w13", holder)
    vars(experts)[name] = holder


class _SaveAdaptersOnly:
    """A model's `save_pretrained`, which would otherwise leave out the experts and not say so."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)  # a cycle would keep a deleted model's memory

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        if not getattr(model, "_hf_peft_config_loaded", False):
            raise NotImplementedError(
                "save_pretrained: a model with packed experts cannot be saved, since the result "
                "would lack them. Keep the checkpoint that it came from; PEFT adapters do save"
            )
        return type(model).save_pretrained(model, *args, **kwargs)


def refuse_saving(model: nn.Module) -> None:
    for part in model.modules():
        if hasattr(part, "save_pretrained") and any(isinstance(m, Packed) for m in part.modules()):
            vars(part)["save_pretrained"] = _SaveAdaptersOnly(part)
