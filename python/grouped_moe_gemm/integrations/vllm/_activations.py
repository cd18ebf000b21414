"""Maps vLLM's activations to ours, where the two agree exactly."""

from typing import Any

from vllm.model_executor.layers import activation as modules
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ..._activations import ActivationLike, SiTU, SwiGLU, SwiGLUStep
from .._serving.eligibility import Unsupported

_PLAIN = ("gelu", "gelu_tanh", "silu_no_mul", "gelu_no_mul", "gelu_tanh_no_mul")  # named alike


def activation_of_experts(layer: RoutedExperts) -> tuple[ActivationLike, bool]:
    """Ours, and whether gate's and up's rows are interleaved."""
    name, moe = layer.activation.value, layer.moe_config
    limit, alpha, beta = given = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta

    def agrees(*values: float | None) -> bool:
        return all(value in (None, ours) for value, ours in zip(given, values, strict=True))

    if name == "silu" and agrees(limit, 1, 0) and (limit is None or limit > 0):
        return SwiGLU(limit), False
    if name == "swigluoai" and agrees(7, 1.702, 1):
        return SwiGLU(7.0, 1.702, 1.0), True
    if name == "swigluoai_uninterleave" and None not in given and limit > 0:
        return SwiGLU(limit, alpha, beta), False
    if name == "swiglustep":
        # Before 0.36, which brought SiTU, this activation's limit was always 7.
        step = limit if limit is not None and hasattr(moe, "activation_situ_beta") else 7.0
        if agrees(step, None, None) and step > 0:
            return SwiGLUStep(step), False
    if not agrees(None, None, None):
        raise Unsupported(f"the activation is {name} with the limit, alpha and beta {given}")
    if name == "situ" and moe.activation_situ_beta is not None:
        return SiTU(moe.activation_situ_beta, moe.activation_situ_linear_beta), False
    if name == "relu2_no_mul":
        return "relu2", False
    if name in _PLAIN:
        return name, False
    raise Unsupported(f"the activation is {name}")


def activation_of_module(module: Any) -> ActivationLike | None:
    """For the `act_fn` of an MLP. None if it is unknown."""
    kind = type(module)
    if kind is modules.SiluAndMul:
        return SwiGLU()
    if kind is modules.SiluAndMulWithClamp:
        return SwiGLU(module.swiglu_limit, module.alpha, module.beta)
    if kind is modules.SwigluStepAndMul:
        return SwiGLUStep(module.limit)
    return "relu2" if kind is modules.ReLUSquaredActivation else None
