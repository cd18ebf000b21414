"""Makes PEFT's `target_parameters` hand its factors to our experts, which never form their product.

PEFT wraps the experts in one `ParamWrapper` for each parameter, and that adds the update to the
weight for the length of a call. The wrappers of our experts get an extension instead. PEFT's
classes are not changed, and PEFT is not imported.
"""

from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from .._lora import MAX_RANK
from .._runtime.library import NAMESPACE as NAME
from ._adapters import Factors, takes_adapters, weight_names
from ._extension import Extension, extend, original_class
from ._llama4 import RoutedExperts
from ._plan import is_experts


class FactorsWrapper(Extension):
    """A `ParamWrapper` around our experts. PEFT's own code serves the calls that they cannot."""

    def update_layer(self, *args: Any, **kwargs: Any) -> Any:
        """PEFT shapes an adapter by `is_transposed`, which Llama 4's experts have only from us."""
        wrapper: Any = self
        experts, update = wrapper.get_base_layer(), super().update_layer  # type: ignore[misc]
        if not isinstance(experts, RoutedExperts) or "is_transposed" in vars(experts):
            return update(*args, **kwargs)
        experts.is_transposed = getattr(original_class(experts), "is_transposed", False)
        try:
            return update(*args, **kwargs)
        finally:
            del experts.is_transposed

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        wrapper: Any = self
        adapters = kwargs.get("adapters", {})  # from the wrappers around this one
        routed = len(args) + len(kwargs) >= 2  # Llama 4's own block passes no slots
        plain = routed and "adapter_names" not in kwargs
        factors = _active_factors(wrapper, checked=len(adapters) > 0) if plain else []
        if not factors:
            return super().forward(x, *args, **kwargs)
        kwargs["adapters"] = {**adapters, wrapper.parameter_name: factors}
        return wrapper.base_layer(x, *args, **kwargs)


def _has_other_forward(experts: Any) -> bool:
    """accelerate's passes every argument to `_old_forward`, and leaves that when it is removed."""
    if "forward" not in experts.__dict__:
        return False
    forward = getattr(experts, "_old_forward", experts.forward)
    return getattr(forward, "__func__", None) is not type(experts).forward


def _takes_factors(experts: Any) -> bool:
    ours = experts.config._experts_implementation == NAME
    return ours and not _has_other_forward(experts) and takes_adapters(experts)


def _active_factors(wrapper: Any, checked: bool) -> list[Factors]:
    """Empty where there is nothing to add, or where PEFT has to add it.

    The experts are `checked` if a wrapper around this one has found that they take factors.
    """
    experts = wrapper.get_base_layer()
    if (
        wrapper.disable_adapters
        or wrapper.merged
        or wrapper.num_experts == 1  # PEFT takes this for a linear layer
        or wrapper.parameter_name not in weight_names(experts)
        or not (checked or _takes_factors(experts))
    ):
        return []
    names = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    if sum([wrapper.r[name] for name in names]) > MAX_RANK:
        return []
    return [_factors(wrapper, name, experts.is_transposed) for name in names]


def _factors(wrapper: Any, name: str, transposed: bool) -> Factors:
    """PEFT keeps A as [E * r, in], and B as [out, r * E]: its experts vary fastest."""
    a = wrapper.lora_A[name].weight.unflatten(0, (wrapper.num_experts, -1))
    b = wrapper.lora_B[name].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    # The parameter gains b @ a if PEFT swapped its sizes, and otherwise the transpose of that.
    if getattr(wrapper, "_did_swap_in_out_features", False) == transposed:
        a, b = b.mT, a.mT
    return Factors(a, b, wrapper.scaling[name])


def _is_wrapper(module: nn.Module) -> bool:
    kind = original_class(module)
    return kind.__name__ == "ParamWrapper" and kind.__module__.startswith("peft.")


def _is_ours(experts: Any) -> bool:
    """A class with a `forward` of its own might not take the factors, or might read the weights."""
    if isinstance(experts, RoutedExperts):
        return True
    if not is_experts(experts) or experts.config._experts_implementation != NAME:
        return False
    source = getattr(type(experts).forward, "__globals__", {}).get("__name__")
    return source == "transformers.integrations.moe"


def _adopt(module: nn.Module, name: str, child: Any) -> None:
    if name == "base_layer" and _is_wrapper(module):
        while _is_wrapper(child):
            child = child.base_layer
        if _is_ours(child):
            extend(module, FactorsWrapper)


def adopt_wrappers(model: nn.Module) -> None:
    """Those that were made before `model` ran on our experts."""
    for module in model.modules():
        if (child := module._modules.get("base_layer")) is not None:
            _adopt(module, "base_layer", child)


@cache
def adopt_new_wrappers() -> None:
    """From now on, each as it is given its experts, which is before it makes an adapter."""
    register_module_module_registration_hook(_adopt)
