"""INT4 parameters in the layout of our kernels, which an engine's own loaders fill.

The engines hold INT4 in other layouts, and some updates of weights run nothing but a parameter's
loader. So we replace the parameters before the first load, and convert each tensor as it arrives.
The engine's loader then picks this rank's experts and shard.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..._weights import Int4Weight, Weight
from ..._weights.int4 import GROUP_SIZES
from ..._weights.int4_layouts import (
    WORD,
    pack_nibbles,
    unpack_awq,
    unpack_gptq_zeros,
    unpack_nibbles,
)
from .eligibility import require
from .layouts import LINEAR, PROJECTIONS, Layout, parameter_name, stacked

_COMPRESSED = "compressed-tensors"
_ZERO_POINTS = ("weight_zero_point", "qzeros")
# Checkpoints may hold these, so a loader must find them. They tell us nothing.
_IGNORED = ("weight_shape", "weight_g_idx", "g_idx")
# Takes the layer, a parameter, values [N, columns] and the rest of an engine's loader's arguments.
Loader = Callable[..., Any]


def _load_by_layer(layer: Any, *args: Any, **kwargs: Any) -> Any:
    return layer.weight_loader(*args, **kwargs)


@dataclass(frozen=True)
class Int4Layout(Layout):
    """Codes [N, K/8], and scales [N, groups] or with zero points [N, groups, 2]."""

    data: str = "qweight"
    scale: str = "scales"
    format: str = "gptq"  # or "gptq_v2", "awq" or "compressed-tensors"
    group_size: int | None = None  # None for whole rows
    symmetric: bool = True
    multiple = 32

    def require_fast(self, hidden_size: int, intermediate_size: int) -> None:
        for size in (hidden_size, intermediate_size):
            require(
                size % (self.group_size or 1) == 0,
                f"this rank's size {size} splits INT4's groups of {self.group_size}",
            )
        super().require_fast(hidden_size, intermediate_size)

    def read(self, layer: nn.Module, projection: str) -> Weight:
        """Scales in the activations' type need no row scale."""
        data, scale = (stacked(layer, projection, name) for name in (self.data, self.scale))
        return Int4Weight((data, scale, None))

    def adapt_experts(
        self, layer: Any, experts: int, width: int, gated: bool, load: Loader = _load_by_layer
    ) -> None:
        """`experts` and `width` are this rank's."""
        sizes = (2 * width if gated else width, layer.hidden_size), (layer.hidden_size, width)
        for projection, (n, k) in zip(PROJECTIONS, sizes, strict=True):
            self._adapt(layer, projection, (experts, n), k, load)

    def adapt_linear(self, linear: Any) -> None:
        n = getattr(linear, "output_size_per_partition", linear.output_size)
        k = getattr(linear, "input_size_per_partition", linear.input_size)
        self._adapt(linear, LINEAR, (n,), k, _load_by_layer)

    def _adapt(
        self, layer: Any, projection: str, rows: tuple[int, ...], k: int, load: Loader
    ) -> None:
        prefix = parameter_name(projection, "")
        device = getattr(layer, prefix + self.data).device
        stock = [
            name.removeprefix(prefix)
            for name, _ in layer.named_parameters(recurse=False)
            if name.startswith(prefix) and not name.endswith("bias")
        ]
        for name in stock:  # first, so that ours can take their memory
            delattr(layer, prefix + name)
        scale_shape = *rows, k // (self.group_size or k), *(() if self.symmetric else (2,))
        forms = {
            self.data: ((*rows, k // WORD), torch.int32),
            self.scale: (scale_shape, layer.params_dtype),
        }
        # Load balancing passes over scalars.
        forms |= {name: ((), torch.int32) for name in stock if name in _ZERO_POINTS + _IGNORED}
        for name, (shape, dtype) in forms.items():
            parameter: Any = nn.Parameter(torch.zeros(shape, dtype=dtype, device=device), False)
            # vLLM unbinds a method from its layer when it keeps a loader for reloads.
            parameter.weight_loader = MethodType(self._loader(prefix, name, load), layer)
            layer.register_parameter(prefix + name, parameter)

    def _loader(self, prefix: str, name: str, load: Loader) -> Loader:
        def loader(layer: Any, param: Tensor, loaded_weight: Tensor, *args: Any, **kw: Any) -> Any:
            if name == self.data:
                target, values = param.data, self._codes(loaded_weight, param.device)
            elif name == self.scale:
                target = param.data if self.symmetric else param.data[..., 0]
                values = loaded_weight if self.format == _COMPRESSED else loaded_weight.mT
            elif name in _ZERO_POINTS and not self.symmetric:
                target = getattr(layer, prefix + self.scale).data[..., 1]
                values = self._zero_points(loaded_weight.to(target.device)).to(target.dtype)
            else:
                return True
            # What the loaders of MoE layers and of linear layers read to find a shard.
            sharded = name == self.data or self.group_size is not None
            view = nn.Parameter(target, requires_grad=False)
            vars(view).update(quant_method="group" if sharded else "channel", output_dim=0)
            vars(view).update({"input_dim": 1} if sharded else {})
            return load(layer, view, values, *args, **kw)

        vars(loader)["supports_moe_loading"] = True  # vLLM's Llama 4 asks
        return loader

    def _codes(self, words: Tensor, device: torch.device) -> Tensor:
        if self.format == "awq":
            return pack_nibbles(unpack_awq(words.to(device)).mT)
        return words if self.format == _COMPRESSED else words.mT

    def _zero_points(self, words: Tensor) -> Tensor:
        """[N, groups], as `Int4Weight` subtracts them."""
        if self.format == "awq":
            codes = unpack_awq(words)
        elif self.format == _COMPRESSED:
            codes = unpack_nibbles(words.mT)
        else:
            codes = unpack_gptq_zeros(words, self.format == "gptq_v2")
        return codes.mT.to(torch.int8) - 8


def _layout(format: str, bits: int, group_size: int | None, symmetric: bool) -> Int4Layout:
    require(bits == 4, f"the weights are integers of {bits} bits")
    group_size = None if group_size == -1 else group_size
    require(group_size in (*GROUP_SIZES, None), f"INT4 has groups of {group_size}")
    names = ("weight_packed", "weight_scale") if format == _COMPRESSED else ("qweight", "scales")
    return Int4Layout(*names, format, group_size, symmetric)


def compressed_layout(
    bits: int, group_size: int | None, symmetric: bool, actorder: str | None = None
) -> Int4Layout:
    """The orders "weight" and "static" leave no trace in a checkpoint."""
    layout = _layout(_COMPRESSED, bits, group_size, symmetric)
    require(
        actorder not in ("group", "dynamic") or layout.group_size is None,
        "actorder permutes the values of INT4's groups",
    )
    return layout


def compressed_linear_layout(scheme: Any) -> Int4Layout:
    """Both engines' schemes for linear layers have these fields."""
    actorder = "group" if getattr(scheme, "has_g_idx", False) else None
    return compressed_layout(
        32 // scheme.pack_factor, scheme.group_size, scheme.symmetric, actorder
    )


def gptq_layout(config: Any) -> Int4Layout:
    """For either engine's configuration of GPTQ on Marlin."""
    return _gptq(config, config.is_sym, config.desc_act)


def awq_layout(config: Any) -> Int4Layout:
    """Likewise for AWQ. Those methods read zero points whatever the configuration says."""
    return _layout("awq", config.weight_bits, config.group_size, False)


def wna16_layout(config: Any) -> Int4Layout:
    """For either engine's `MoeWNA16Config`, which serves both."""
    if config.linear_quant_method == "gptq":
        return _gptq(config, not config.has_zp, config.full_config.get("desc_act"))
    return _layout("awq", config.weight_bits, config.group_size, not config.has_zp)


def _gptq(config: Any, symmetric: bool, desc_act: bool | None) -> Int4Layout:
    given = config.full_config
    format = given.get("checkpoint_format") or given.get("format") or "gptq"
    require(format in ("gptq", "gptq_v2"), f"GPTQ's checkpoint_format is {format}")
    layout = _layout(format, config.weight_bits, config.group_size, symmetric)
    require(
        not desc_act or layout.group_size is None, "desc_act permutes the values of INT4's groups"
    )
    return layout
