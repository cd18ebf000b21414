"""Our implementation of transformers' experts interface."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from .._autograd.common import any_autocast, autocast_dtype
from .._moe import fused_experts
from .._runtime.library import require_tensor
from .._weights import Weight
from .._weights.tensor import PackedParameter, is_packed
from ._activation import own_activation, prepare_for_compile
from ._adapters import Adapters, fused_activation, lora_of, weight_names
from ._families import refuse_other_families
from ._peft import adopt_new_wrappers
from ._unfused import unfused_experts

NAME = "grouped_moe_gemm"
HALVES = (torch.bfloat16, torch.float16)


def _compute_dtype(hidden: Tensor) -> torch.dtype:
    require_tensor("hidden_states", hidden)
    if any_autocast() and torch.is_autocast_enabled(hidden.device.type):
        return torch.get_autocast_dtype(hidden.device.type)
    if hidden.dtype not in HALVES:
        raise ValueError(
            f"hidden_states: dtype must be bfloat16 or float16, so load the model with "
            f"dtype=torch.bfloat16 or run it under torch.autocast; got {hidden.dtype}"
        )
    return hidden.dtype


def _weight(module: Any, name: str, dtype: torch.dtype, trains: bool) -> Weight:
    """[E, N, K]. It is read on every call, since adapters and offloading replace it.

    Where the layer `trains` it, it rounds an FP32 weight itself, for a gradient in FP32.
    """
    weight = getattr(module, name)
    if type(weight) is PackedParameter or not isinstance(weight, Tensor):
        return weight.quantized
    if hasattr(weight, "placements") and is_packed(weight):
        return weight
    if weight.dtype != dtype:
        if weight.dtype not in (*HALVES, torch.float32) or not any_autocast():
            raise ValueError(f"{name}: dtype must be hidden_states', {dtype}; got {weight.dtype}")
        if not (trains and weight.dtype is torch.float32 and autocast_dtype(weight) is dtype):
            weight = weight.to(dtype)
    return weight.mT if module.is_transposed else weight


def _factors(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Biases and routing weights, in a type that the kernels take beside `dtype`."""
    return tensor if tensor.dtype in (dtype, torch.float32) else tensor.float()


def operands_of(
    module: Any, dtype: torch.dtype, fused: bool = True
) -> tuple[Weight, Weight, Tensor | None, Tensor | None]:
    """w13, w2 and their biases."""
    first, second = weight_names(module)
    trains = fused and torch.is_grad_enabled()
    w13, w2 = _weight(module, first, dtype, trains), _weight(module, second, dtype, trains)
    if not module.has_bias:
        return w13, w2, None, None
    w13_bias, w2_bias = getattr(module, first + "_bias"), module.down_proj_bias
    return w13, w2, _factors(w13_bias, dtype), _factors(w2_bias, dtype)


def experts_forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Adapters | None = None,
) -> Tensor:
    """[T, H] of `hidden_states`' type. An id that is out of range is an empty slot.

    Each projection of `module` is a tensor, or an object whose `quantized` is a quantised weight
    [E, N, K], whatever `is_transposed` says. `adapters` is only for a module that
    `takes_adapters`.
    """
    dtype = _compute_dtype(hidden_states)
    require_tensor("top_k_index", top_k_index)
    require_tensor("top_k_weights", top_k_weights)
    hidden = hidden_states if hidden_states.dtype == dtype else hidden_states.to(dtype)
    weights = _factors(top_k_weights, dtype)
    gated = module.has_gate
    interleaved = gated and not module.is_concatenated
    activation = fused_activation(module)
    w13, w2, w13_bias, w2_bias = operands_of(module, dtype, activation is not None)
    quantize = getattr(module, "quantize_activations", False)
    normed = getattr(module, "has_post_expert_norm", False)
    on_input = getattr(module, "apply_router_weight_on_input", False)
    if activation is None:
        if on_input or hasattr(w13, "placements"):
            raise ValueError(
                f"{type(module).__name__}: experts that are sharded, or Llama 4's, need an "
                f"activation that fused_experts has, and no norm"
            )
        out = unfused_experts(
            hidden, w13, w2, weights, top_k_index,
            activation=own_activation(module, gated),
            norm=module._apply_post_expert_norm if normed else None,
            w13_bias=w13_bias, w2_bias=w2_bias, quantize_activations=quantize,
        )  # fmt: skip
    else:
        out = fused_experts(
            hidden, w13, w2, weights, top_k_index, activation=activation, interleaved=interleaved,
            w13_bias=w13_bias, w2_bias=w2_bias, quantize_activations=quantize,
            apply_router_weight_on_input=on_input,
            lora=lora_of(module, adapters, hidden) if adapters else None,
        )  # fmt: skip
    return out if hidden is hidden_states else out.to(hidden_states.dtype)


def _refuse_fp8_module(module: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        f'experts_implementation: "{NAME}" needs an FP8 checkpoint to be loaded by '
        f"{NAME}.integrations.transformers.from_pretrained; "
        f"got transformers' own {type(module).__name__}"
    )


def register() -> None:
    """Makes `experts_implementation="grouped_moe_gemm"` valid. Calling it again does no harm."""
    try:
        from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    except ImportError as error:
        raise ImportError(
            f'this needs transformers 5.17 or later: pip install "{NAME}[transformers]" ({error})'
        ) from error
    prepare_for_compile()
    refuse_other_families()
    adopt_new_wrappers()
    ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, _refuse_fp8_module)
