"""How a standard checkpoint holds a model's experts: the names, the shapes and the config."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._weights.fp8 import FP8_BLOCK
from .._weights.mxfp4 import MX_BLOCK
from .._weights.nvfp4 import NVFP4_BLOCK
from .._weights.tensor import PackedParameter
from . import _int4_files
from ._plan import is_experts

DIVISOR = "weight_global_scale"  # the end of a name under which a file holds a scale's reciprocal
_NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_COMPRESSED = "compressed-tensors"
# For each weight's `_scheme`: compressed-tensors' name for the format, and its arguments.
_FORMATS: dict[str, tuple[str, dict[str, Any]]] = {
    "nvfp4": (
        "nvfp4-pack-quantized",
        {"num_bits": 4, "strategy": "tensor_group", "group_size": NVFP4_BLOCK},
    ),
    "mxfp4": (
        "mxfp4-pack-quantized",
        {"num_bits": 4, "strategy": "group", "group_size": MX_BLOCK, "scale_dtype": "torch.uint8"},
    ),
    "tensor": ("float-quantized", {"num_bits": 8, "strategy": "tensor"}),
    "channel": ("float-quantized", {"num_bits": 8, "strategy": "channel"}),
    "block": (
        "float-quantized",
        {"num_bits": 8, "strategy": "block", "block_structure": [FP8_BLOCK, FP8_BLOCK]},
    ),
}


def _described(weight: Any) -> tuple[str, dict[str, Any]]:
    if weight._scheme == "int4":
        return "pack-quantized", _int4_files.arguments_of(weight)
    format, arguments = _FORMATS[weight._scheme]
    return format, {"type": "float", "symmetric": True, **arguments}


def projections_of(model: Any) -> dict[str, Any]:
    """The name of each weight of experts in `model`, with its module."""
    return {
        f"{path}.{name}": module
        for path, module in model.named_modules(remove_duplicate=False)
        if is_experts(module)
        for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    }


class Layout:
    """`state` has the model's names, with each packed weight whole.

    With `original`, names follow the checkpoint that the model came from.
    """

    def __init__(self, model: Any, state: dict[str, Any], original: bool = True) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._model, self._state, self._original = model, state, original
        self._modules = {key: one for key, one in projections_of(model).items() if key in state}
        self._converters = [
            one for one in get_model_conversion_mapping(model) if hasattr(one, "operations")
        ]
        self._packed = {
            key: state[key].quantized._scheme
            for key in self._modules
            if isinstance(state[key], PackedParameter)
        }
        kinds = set(self._packed.values())
        interleaved = not any(self._modules[key].is_concatenated for key in self._packed)
        if kinds == {"block"}:
            self._method = "fp8"
        else:
            self._method = "mxfp4" if kinds == {"mxfp4"} and interleaved else _COMPRESSED

    def _renamed(self, key: str) -> str:
        from transformers.core_model_loading import revert_weight_conversion

        if not self._original:
            return key
        return next(iter(revert_weight_conversion(self._model, {key: torch.empty(0)})))

    def _sources(self, key: str) -> list[str]:
        """The patterns of the tensors from which transformers converts the family's `key`."""
        return [
            source
            for converter in self._converters
            if any(re.search(target, key) for target in converter.target_patterns)
            for source in converter.source_patterns
        ]

    def layer(self, key: str) -> str:
        """What comes before an expert's number, in the names of `key`'s matrices."""
        return self._renamed(f"{key.rpartition('.')[0]}.0.up_proj.weight").rsplit(".", 3)[0]

    def _fits(self, key: str, form: str) -> bool:
        """Whether its scales allow gate and up to be stored "joined", or "apart"."""
        kind, alternate = self._packed.get(key), not self._modules[key].is_concatenated
        if not key.endswith("gate_up_proj") or kind not in ("block", "tensor"):
            return True
        weight = self._state[key].quantized
        if alternate or (kind == "block" and weight.shape[1] // 2 % FP8_BLOCK):
            return (form == "apart") == weight._concatenated
        return True

    def _is_stack(self, key: str) -> bool:
        """Whether one tensor holds all its experts. compressed-tensors knows only matrices."""
        if key not in self._packed or self._method == _COMPRESSED:
            return False
        return not self._sources(key) and self._fits(key, "joined")

    def tensors(self, key: str) -> dict[str, Tensor]:
        """The checkpoint's tensors for the weight `key`, as views of `state`'s.

        Matrices take their rows of the weight's bias along. A `DIVISOR` is not yet inverted, and
        may be repeated for each row. INT4's are not yet `as_in_files`.
        """
        return self._stack(key) if self._is_stack(key) else self._matrices(key)

    def consumed(self, key: str) -> list[str]:
        """The names in `state` that `tensors(key)` stands for."""
        bias = f"{key}_bias"
        return [key, bias] if bias in self._state and not self._is_stack(key) else [key]

    def _stack(self, key: str) -> dict[str, Tensor]:
        name, weight = self._renamed(key), self._state[key]
        data, scale, _ = weight.quantized.raw_arguments
        if self._method == "mxfp4":
            blocks = data.unflatten(-1, (-1, MX_BLOCK // 2))
            return {f"{name}_blocks": blocks, f"{name}_scales": scale}
        parts = {name: data, f"{name}_scale_inv": scale.flatten(1, 2)}
        return {name: part.mT if weight.transposed else part for name, part in parts.items()}

    def _matrices(self, key: str) -> dict[str, Tensor]:
        layer, names = self.layer(key), [key.rpartition(".")[2]]
        if names == ["gate_up_proj"] and self._fits(key, "apart"):
            names = ["gate_proj", "up_proj"]
        if any(re.search(r"\.w[123]\.", source) for source in self._sources(key)):
            names = [_NUMBERED.get(name, name) for name in names]
        return {
            f"{layer}.{expert}.{name}.{end}": matrix
            for half, name in enumerate(names)
            for end, stack in self._projection(key, half, len(names)).items()
            for expert, matrix in enumerate(stack)
        }

    def _projection(self, key: str, half: int, halves: int) -> dict[str, Tensor]:
        """The stacks of one projection, by the ends of their matrices' names."""
        module, weight, kind = self._modules[key], self._state[key], self._packed.get(key)

        def rows(stack: Tensor) -> Tensor:
            if stack.shape[1] == 1:  # one scale for both halves
                return stack
            if module.is_concatenated:
                return stack.chunk(halves, 1)[half]
            return stack[:, half::halves]

        bias = self._state.get(f"{key}_bias")
        stacks = {} if bias is None else {"bias": rows(bias)}
        if kind is None:
            return stacks | {"weight": rows(weight.mT if module.is_transposed else weight)}
        if kind == "int4":
            stacks |= {
                end: rows(one) for end, one in _int4_files.views_of(weight.quantized).items()
            }
            count, n, k = weight.quantized.shape
            return stacks | {"weight_shape": torch.tensor([[n // halves, k]] * count, device="cpu")}
        data, scale, row_scale = weight.quantized.raw_arguments
        if kind in ("nvfp4", "mxfp4"):
            stacks |= {"weight_packed": rows(data), "weight_scale": rows(scale)}
            return stacks | ({DIVISOR: rows(row_scale)} if kind == "nvfp4" else {})
        if kind == "block":
            factors = rows(scale.flatten(1, 2))
        else:
            factors = rows(row_scale)[..., None] if kind == "channel" else rows(row_scale)
        end = "weight_scale_inv" if self._method == "fp8" else "weight_scale"
        return stacks | {"weight": rows(data), end: factors}

    def config(self, plain: Iterable[str]) -> dict[str, Any]:
        """`quantization_config`, for a checkpoint in which the matrices `plain` are unquantised."""
        others = {name.removesuffix(".weight") for name in plain if name.endswith(".weight")}
        others |= {self.layer(key) for key in self._modules if key not in self._packed}
        if self._method == _COMPRESSED:
            return self._compressed_config() | {"ignore": sorted(others)}
        config = {"quant_method": self._method, "modules_to_not_convert": sorted(others)}
        blocks = {"activation_scheme": "dynamic", "weight_block_size": [FP8_BLOCK, FP8_BLOCK]}
        return config | blocks if self._method == "fp8" else config

    def _compressed_config(self) -> dict[str, Any]:
        by_form: dict[str, dict[str, Any]] = {}
        for key in self._packed:
            format, weights = _described(self._state[key].quantized)
            new = {"targets": [], "format": format, "weights": weights}
            ends = "down_proj|w2" if key.endswith("down_proj") else "(gate|up|gate_up)_proj|w1|w3"
            pattern = rf"re:{re.escape(self.layer(key))}\.\d+\.({ends})$"
            by_form.setdefault(repr(weights), new)["targets"].append(pattern)
        groups = {f"group_{number}": group for number, group in enumerate(by_form.values())}
        format, *others = {group["format"] for group in groups.values()}
        return {
            "quant_method": _COMPRESSED,
            "format": "mixed-precision" if others else format,
            "quantization_status": "compressed",
            "config_groups": groups,
        }
