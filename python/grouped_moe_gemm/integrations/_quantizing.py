"""Quantises the experts of a transformers model that is already in memory."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._weights import FORMATS, QuantizedWeight, takes_fp8_activations
from .._weights.tensor import PackedParameter
from ..checkpoints._stacks import Quantizer, stack
from . import _experts, _llama4, _packed
from ._block import fuse_blocks
from ._export import projections_of

_DTYPES = *_experts.HALVES, torch.float32


def check_quantize_activations(value: object) -> None:
    if value is not None and not isinstance(value, bool):
        raise ValueError(f"quantize_activations: must be None, True or False; got {value!r}")


def require_fp8_activations(available: bool) -> None:
    if not available:
        raise ValueError(
            "quantize_activations: True needs FP8, MXFP4 or INT4 experts; this model has none"
        )


def set_quantize_activations(
    model: nn.Module, packed: dict[str, QuantizedWeight], value: bool | None
) -> None:
    for name, module in projections_of(model).items():
        # True is refused by a layer with no weight that takes it, as a mixed checkpoint may have.
        if value is False or takes_fp8_activations(packed.get(name)):
            module.quantize_activations = value


def quantized_stack(
    quantize: Quantizer, source: Any, name: str, module: Any, value: Tensor, device: torch.device
) -> QuantizedWeight:
    """The weight `name` of the experts `module`, on `device`. `source` takes the blame."""
    rows = value.mT if module.is_transposed else value
    halves = name.endswith("gate_up_proj") and module.is_concatenated
    return stack(
        lambda e: quantize(source, rows[e : e + 1], halves, value.dtype), range(len(rows)), device
    )


class _Parameter(NamedTuple):
    name: str

    def error(self, message: str) -> ValueError:
        return ValueError(f"model: {self.name}: {message}")


def quantize_experts(
    model: Any, quantize: str, *, quantize_activations: bool | None = False
) -> Any:
    """Packs the experts of `model` in place, as `from_pretrained` does, and returns it.

    `quantize` is "fp8", "nvfp4", "mxfp4" or "int4". Experts that are packed already stay as they
    are. An error leaves the model unchanged.
    """
    _experts.register()
    from transformers import PreTrainedModel

    if not isinstance(model, PreTrainedModel):
        raise ValueError(
            f"model: must be a transformers model, with no wrapper; got {type(model).__name__}"
        )
    if quantize not in list(FORMATS):
        raise ValueError(f"quantize: must be one of {list(FORMATS)}; got {quantize!r}")
    check_quantize_activations(quantize_activations)
    if quantize_activations:
        require_fp8_activations(FORMATS[quantize]._fp8_activations)
    for text_model in _llama4.text_models(model):
        _llama4.adopt(text_model)
    with torch.no_grad():
        packed = _quantized(model, quantize)
        model.set_experts_implementation(_experts.NAME)
        _packed.install(model, packed)
    set_quantize_activations(model, packed, quantize_activations)
    fuse_blocks(model)
    return model


def _quantized(model: Any, format: str) -> dict[str, QuantizedWeight]:
    """They wait in host memory, so that a GPU needs no room for a second set of experts."""
    modules = projections_of(model)
    weights = {key: getattr(module, key.rpartition(".")[2]) for key, module in modules.items()}
    plain = {key: one for key, one in weights.items() if not isinstance(one, PackedParameter)}
    if not plain:
        raise ValueError(
            f"model: must have unquantised experts that follow transformers' experts interface; "
            f"got a {type(model).__name__} with none"
        )
    for key, weight in plain.items():
        if type(weight) is not nn.Parameter or weight.is_meta or weight.dtype not in _DTYPES:
            raise _Parameter(key).error(
                f"must be an ordinary parameter in memory, of 16 or 32 bits; "
                f"got a {type(weight).__name__} of {weight.dtype} on {weight.device}"
            )
    widths = (one.shape[1 if modules[key].is_transposed else 2] for key, one in weights.items())
    quantizer, host = Quantizer(format, math.gcd(*widths)), torch.device("cpu")
    done: dict[Tensor, QuantizedWeight] = {}
    for key, weight in plain.items():
        if weight not in done:  # or it is tied
            source = _Parameter(key)
            done[weight] = quantized_stack(quantizer, source, key, modules[key], weight, host)
    return {key: done[weight] for key, weight in plain.items()}
