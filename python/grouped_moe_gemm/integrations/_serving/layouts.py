"""Reads an engine's expert parameters in place.

Engines replace parameters and overwrite them while captured graphs hold their addresses. So no
weight is kept between calls, and whatever we derive becomes a parameter of the layer, which the
engine moves and reloads with the others.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..._weights import Fp8Weight, Mxfp4Weight, Nvfp4Weight, Weight
from .eligibility import require

PROJECTIONS = ("w13", "w2")
LINEAR = ""  # the projection of a linear layer, which has no prefix and is read as one expert


def set_parameter(layer: nn.Module, name: str, values: Tensor) -> None:
    """Overwrites the parameter if there is one of that form, since a graph may read it."""
    old = getattr(layer, name, None)
    if old is not None and (old.shape, old.dtype) == (values.shape, values.dtype):
        old.data.copy_(values)
        return
    new = nn.Parameter(values.contiguous(), requires_grad=False)
    vars(new).update(vars(old) if old is not None else {})  # such as the engine's weight loader
    setattr(layer, name, new)


def parameter_name(projection: str, name: str) -> str:
    return name if projection == LINEAR else f"{projection}_{name}"


def stacked(layer: nn.Module, projection: str, name: str) -> Tensor:
    """A parameter's data, with the experts as its first axis."""
    data = getattr(layer, parameter_name(projection, name)).data
    return data[None] if projection == LINEAR else data


@dataclass(frozen=True)
class Layout:
    """16-bit weights. Fields name parameters, less their prefix "w13_" or "w2_"."""

    data: str = "weight"
    # What H and I must be multiples of for the prefill kernels.
    multiple = 8

    def require_fast(self, hidden_size: int, intermediate_size: int) -> None:
        """Other layers would prefill on the decode kernels, slower than the engine does."""
        require(
            hidden_size % self.multiple == 0 and intermediate_size % self.multiple == 0,
            f"the sizes {hidden_size} and {intermediate_size} are not multiples of {self.multiple}",
        )

    def prepare(self, layer: nn.Module, projection: str) -> None:
        """Runs after each load, and may run again on what it has already prepared."""

    def read(self, layer: nn.Module, projection: str) -> Weight:
        return stacked(layer, projection, self.data)


@dataclass(frozen=True)
class Fp8Layout(Layout):
    scale: str = "weight_scale"
    granularity: str = "tensor"
    narrow_scale: str | None = None  # what the checkpoint holds instead of `scale`
    multiple = 16

    def prepare(self, layer: nn.Module, projection: str) -> None:
        scale = getattr(layer, parameter_name(projection, self.narrow_scale or self.scale)).data
        if scale.dtype != torch.float32:
            set_parameter(layer, parameter_name(projection, self.scale), scale.float())

    def read(self, layer: nn.Module, projection: str) -> Weight:
        data, scale = (stacked(layer, projection, name) for name in (self.data, self.scale))
        if self.granularity == "tensor":
            scale = scale.squeeze(-1) if scale.dim() == 2 else scale  # [E, 1] without a gate
        return Fp8Weight.from_checkpoint(data, scale, granularity=self.granularity, in_place=True)


@dataclass(frozen=True)
class Nvfp4Layout(Layout):
    scale: str = "weight_scale"
    global_scale: str = "weight_scale_2"
    divisor: str | None = None  # what the checkpoint holds instead of `global_scale`
    multiple = 16

    def prepare(self, layer: nn.Module, projection: str) -> None:
        if self.divisor is not None:
            divisor = getattr(layer, parameter_name(projection, self.divisor)).data
            set_parameter(layer, parameter_name(projection, self.global_scale), 1 / divisor.float())
        data, scale = (stacked(layer, projection, name) for name in (self.data, self.scale))
        _move_signs_to_codes(data.view(torch.uint8), scale.view(torch.uint8))

    def read(self, layer: nn.Module, projection: str) -> Weight:
        names = self.data, self.scale, self.global_scale
        data, scale, factor = (stacked(layer, projection, name) for name in names)
        factor = factor.squeeze(-1) if factor.dim() == 2 else factor  # [E, 1] without a gate
        return Nvfp4Weight.from_checkpoint(data, scale, factor, in_place=True)


@dataclass(frozen=True)
class Mxfp4Layout(Layout):
    scale: str = "weight_scale"
    multiple = 32

    def read(self, layer: nn.Module, projection: str) -> Weight:
        data, scale = (stacked(layer, projection, name) for name in (self.data, self.scale))
        return Mxfp4Weight.from_checkpoint(data.view(torch.uint8), scale, in_place=True)


def _move_signs_to_codes(data: Tensor, scale: Tensor) -> None:
    """The kernels take no negative block scale, and dummy weights have them. No value changes."""
    for expert in (scale.flatten(1).amax(1) > 0x7F).nonzero().flatten().tolist():
        both_signs = (scale[expert] >> 7) * 0x88
        data[expert].unflatten(-1, (-1, 8)).bitwise_xor_(both_signs[..., None])
        scale[expert].bitwise_and_(0x7F)
