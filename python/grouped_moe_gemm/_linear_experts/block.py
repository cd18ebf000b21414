"""Reads a MoE block made of `nn.Linear` modules, and refuses what the layer would not reproduce."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._autograd.common import autocast_dtype
from .._autograd.function import transforms_active
from .._gemm.grouped import grouped_mm
from .._routing import Routing, dsv3_router_gemm, select_experts
from .._runtime.limits import MAX_EXPERTS, MAX_TOP_K
from .stacked import stack_in_place, stacked_experts

_PROJECTIONS = (("w1", "w3", "w2"), ("gate_proj", "up_proj", "down_proj"))  # gate, up, down
_ACTIVATION_NAMES = ("act_fn", "act", "activation", "activation_fn")
# By the class's name, since most are transformers'.
_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
    "PytorchGELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


def _is_hooked(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def _is_plain_linear(module: Any) -> bool:
    """`torch.func` puts tensors in the parameters' places."""
    if type(module) is not nn.Linear or _is_hooked(module):
        return False
    return type(module.weight) is nn.Parameter or (
        type(module.weight) is Tensor and transforms_active()
    )


def _does_nothing(module: nn.Module | None) -> bool:
    if isinstance(module, nn.Dropout):
        return module.p == 0 or not module.training
    return module is None or isinstance(module, nn.Identity)


def _activation(index: int, expert: nn.Module) -> str:
    """An expert that names none has SiLU, as in Axolotl."""
    for name in _ACTIVATION_NAMES:
        if (function := getattr(expert, name, None)) is None:
            continue
        if function is F.silu:
            return "silu"
        if isinstance(function, nn.GELU) and function.approximate == "tanh":
            return "gelu_tanh"
        if type(function).__name__ in _ACTIVATIONS:
            return _ACTIVATIONS[type(function).__name__]
        raise ValueError(
            f"experts: expert {index}'s {name} must be SiLU or GELU's tanh form; got {function!r}"
        )
    return "silu"


def _projections(index: int, expert: Any) -> list[nn.Linear]:
    """Gate, up and down."""
    children: dict[str, Any] = expert._modules if isinstance(expert, nn.Module) else {}
    names = _PROJECTIONS[0 if "w1" in children else 1]
    if not all(name in children for name in names):
        raise ValueError(
            f"experts: expert {index} must be a module with w1, w3 and w2, or gate_proj, up_proj "
            f"and down_proj; got {type(expert).__name__} with {list(children)}"
        )
    if _is_hooked(expert):
        raise ValueError(
            f"experts: expert {index} is never called, so it must have no hooks; got some"
        )
    for name, child in children.items():
        if name in names and not _is_plain_linear(child):
            raise ValueError(
                f"experts: expert {index}'s {name} must be a plain nn.Linear, without adapters, "
                f"quantisation, sharding or hooks; got {type(child).__module__}.{child!r}"
            )
        if name not in names and name not in _ACTIVATION_NAMES and not _does_nothing(child):
            raise ValueError(
                f"experts: expert {index} must hold only its projections and activation; "
                f"got {name}, {child!r}"
            )
    return [children[name] for name in names]


def _checked(
    what: str, parts: list[Any], shape: tuple[int, ...], hidden: Tensor, is_bias: bool = False
) -> list[Tensor]:
    """Parameters for one stack, or none if they are biases that no expert has."""
    first = parts[0]
    if any((part is None) != (first is None) for part in parts):
        raise ValueError(f"experts: {what} must be all present or all None; got some of each")
    if first is None:
        return []
    dtype, device = first.dtype, hidden.device
    if autocast_dtype(first) != hidden.dtype and dtype not in (
        hidden.dtype,
        torch.float32 if is_bias else None,
    ):
        raise ValueError(f"experts: {what} must have hidden's dtype, {hidden.dtype}; got {dtype}")
    for part in parts:
        if part.shape != shape or part.dtype != dtype or part.device != device:
            raise ValueError(
                f"experts: {what} must all be {dtype} {list(shape)} on {device}; "
                f"got {part.dtype} {list(part.shape)} on {part.device}"
            )
    return parts


def _parameters(hidden: Tensor, experts: Any) -> tuple[str, list[list[Tensor]]]:
    """The activation, and the lists that `stacked_experts` takes."""
    if not hasattr(experts, "num_experts") and not hasattr(experts, "__len__"):
        raise ValueError(
            f"experts: must have num_experts or a length; got {type(experts).__name__}"
        )
    count = experts.num_experts if hasattr(experts, "num_experts") else len(experts)
    if not 1 <= count <= MAX_EXPERTS:
        raise ValueError(f"experts: there must be from 1 to {MAX_EXPERTS}; got {count}")
    first: list[nn.Linear] = []
    second: list[nn.Linear] = []
    activations = set()
    for index in range(count):
        gate, up, down = _projections(index, expert := experts[index])
        first += gate, up
        second.append(down)
        activations.add(_activation(index, expert))
    if len(activations) > 1:
        raise ValueError(f"experts: must all have one activation; got {sorted(activations)}")
    h, i = hidden.shape[-1], first[0].weight.shape[0]
    return activations.pop(), [
        _checked("gate's and up's weights", [m.weight for m in first], (i, h), hidden),
        _checked("down's weights", [m.weight for m in second], (h, i), hidden),
        _checked("gate's and up's biases", [m.bias for m in first], (i,), hidden, is_bias=True),
        _checked("down's biases", [m.bias for m in second], (h,), hidden, is_bias=True),
    ]


def _check_gate(gate: Any, hidden: Tensor, experts: int) -> None:
    if not isinstance(gate, nn.Module):
        raise ValueError(f"gate: must be a module; got {type(gate).__name__}")
    shape = experts, hidden.shape[-1]
    if _is_plain_linear(gate):
        weight: Any = gate.weight
        if weight.shape != shape or weight.device != hidden.device:
            raise ValueError(
                f"gate: its weight must be [E, H] = {list(shape)} on {hidden.device}; "
                f"got {list(weight.shape)} on {weight.device}"
            )


def _logits(gate: Any, x: Tensor) -> Tensor:
    """FP32 [T, E]. A gate that our GEMMs cannot stand in for, such as an FP32 one, is called."""
    weight = getattr(gate, "weight", None)
    if _is_plain_linear(gate) and x.dtype in (gate.weight.dtype, autocast_dtype(gate.weight)):
        weight = gate.weight.to(x.dtype)
        if gate.bias is None:
            return dsv3_router_gemm(x, weight, torch.float32)
        bias = gate.bias[None]
        return grouped_mm(x[None], weight.T[None], bias=bias, out_dtype=torch.float32)[0]
    if isinstance(weight, Tensor) and weight.dtype in (
        torch.float32,
        torch.bfloat16,
        torch.float16,
    ):
        x = x.to(weight.dtype)
    return gate(x)


def linear_moe(hidden: Tensor, gate: nn.Module, experts: Any, top_k: int) -> tuple[Tensor, Tensor]:
    if hidden.dtype not in (torch.bfloat16, torch.float16) or hidden.dim() == 0:
        raise ValueError(
            f"hidden: must be BF16 or FP16 [..., H]; got {hidden.dtype} {list(hidden.shape)}"
        )
    routing, (activation, lists) = Routing(top_k), _parameters(hidden, experts)
    count = len(lists[1])
    if top_k > min(count, MAX_TOP_K):
        raise ValueError(
            f"top_k: must be at most {MAX_TOP_K}, and at most the {count} experts; got {top_k}"
        )
    _check_gate(gate, hidden, count)
    if not torch.compiler.is_compiling() and not transforms_active():
        for parameters in lists:
            stack_in_place(parameters)

    x = hidden.reshape(math.prod(hidden.shape[:-1]), hidden.shape[-1])
    logits = _logits(gate, x)
    if not isinstance(logits, Tensor) or logits.shape != (x.shape[0], count):
        got = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise ValueError(f"gate: must return logits [T, E] = [{x.shape[0]}, {count}]; got {got}")
    logits = logits.float()
    weights, ids = select_experts(logits, routing)
    return stacked_experts(activation, x, weights, ids, lists).view(hidden.shape), logits
