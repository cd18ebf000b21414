"""Low-rank adapters on an experts module's weights, as the layer's one `LoRA`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._activations import ActivationLike
from .._lora import LoRA
from ._activation import activation_of


class Factors(NamedTuple):
    """Adds scale * b @ a to a weight [E, N, K]."""

    a: Tensor
    b: Tensor
    scale: float


Adapters = dict[str, list[Factors]]  # by the weight's name


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def fused_activation(module: Any) -> ActivationLike | None:
    """None for experts that take the unfused path."""
    if getattr(module, "has_post_expert_norm", False):
        return None
    return activation_of(module, module.has_gate, module.has_gate and not module.is_concatenated)


def takes_adapters(module: Any) -> bool:
    """Whether the module's call of the layer may have a `lora`."""
    if getattr(module, "quantize_activations", False):
        return False
    sharded = hasattr(module._parameters.get("down_proj"), "placements")
    return not sharded and fused_activation(module) is not None


def _joined(parts: list[Tensor], axis: int, hidden: Tensor) -> Tensor:
    """On `hidden`'s device: dense and of its type, or FP32, which the layer rounds and packs."""
    whole = parts[0] if len(parts) == 1 else torch.cat(parts, axis)
    if whole.dtype == hidden.dtype:
        return whole.to(hidden.device).contiguous()
    return whole.to(hidden.device, torch.float32)


def _pair(factors: list[Factors], scale: float, hidden: Tensor) -> tuple[Tensor | None, ...]:
    """Several adapters are one of their summed ranks. `a` takes what `scale` leaves over."""
    if not factors:
        return None, None
    a = [one.a if one.scale == scale else one.a.float() * (one.scale / scale) for one in factors]
    return _joined(a, 1, hidden), _joined([one.b for one in factors], 2, hidden)


def lora_of(module: Any, adapters: Adapters, hidden: Tensor) -> LoRA:
    first, second = (adapters.get(name, []) for name in weight_names(module))
    scale = max([abs(one.scale) for one in first + second])
    (a13, b13), (a2, b2) = _pair(first, scale, hidden), _pair(second, scale, hidden)
    return LoRA(a13, b13, a2, b2, float(scale))
