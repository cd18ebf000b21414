"""Between an `Int4Weight`'s raw arguments and the tensors of compressed-tensors' files.

Ours hold the zero points beside the scales, and a power of two that is taken out of the scales.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._weights import Int4Weight
from .._weights.int4 import GROUP_SIZES, expert_factors
from .._weights.int4_layouts import WORD, pack_nibbles, unpack_nibbles

FACTOR = "weight_factor"  # the end of a name for that power of two, which no file has


def arguments_of(weight: Int4Weight) -> dict[str, Any]:
    """compressed-tensors' description of the format."""
    groups = {"strategy": "group", "group_size": weight.group_size}
    form = {"type": "int", "num_bits": 4, "symmetric": weight.symmetric}
    return form | (groups if weight.group_size in GROUP_SIZES else {"strategy": "channel"})


def views_of(weight: Int4Weight) -> dict[str, Tensor]:
    """Stacks [E, N or fewer, ...], by the ends of their matrices' names."""
    data, scale, factors = weight.raw_arguments
    assert scale is not None and factors is not None
    stacks = {"weight_packed": data, FACTOR: factors[..., None]}
    if weight.symmetric:
        return stacks | {"weight_scale": scale}
    return stacks | {"weight_scale": scale[..., 0], "weight_zero_point": scale[..., 1]}


def _modules(views: dict[str, Tensor]) -> list[str]:
    return [name.removesuffix(FACTOR) for name in views if name.endswith(FACTOR)]


def as_in_files(views: dict[str, Tensor]) -> dict[str, Tensor]:
    """`views` are matrices of any format. Those of INT4 weights are converted."""
    tensors = dict(views)
    for module in _modules(views):
        scale, factor = views[f"{module}weight_scale"], tensors.pop(module + FACTOR)
        tensors[f"{module}weight_scale"] = (scale * factor).to("cpu", scale.dtype)
        if (zeros := views.get(name := f"{module}weight_zero_point")) is not None:
            if (zeros > 7).any():
                raise ValueError(f"{name}: compressed-tensors holds values from -8 to 7; got 8")
            codes = F.pad(zeros.cpu().T + 8, (0, -len(zeros) % WORD))
            tensors[name] = pack_nibbles(codes).T
    return tensors


def as_in_model(given: dict[str, Tensor], views: dict[str, Tensor]) -> dict[str, Tensor]:
    """The inverse, for those of a file's tensors that are `given`. The model keeps its factors."""
    tensors, lacking = dict(given), []
    for module in _modules(views):
        factor = views[module + FACTOR]
        own = views[name := f"{module}weight_scale"]
        if (scale := given.get(name)) is not None and scale.shape == own.shape and not own.is_meta:
            if scale.dtype != own.dtype:
                raise ValueError(f"{name}: must be {own.dtype}, as in the model; got {scale.dtype}")
            tensors[name] = scale = (scale.to(own.device) / factor).to(own.dtype)
            if not torch.equal(scale, own) and expert_factors(scale[None]) != 1:
                raise ValueError(f"{name}: must be near the model's in size; got far from it")
        zeros = given.get(name := f"{module}weight_zero_point")
        whole = all(f"{module}weight_{end}" in given for end in ("packed", "scale", "shape"))
        lacking += [name] * (whole and zeros is None and name in views)
        if zeros is not None and name in views:
            shape = [-(-len(own) // WORD), own.shape[1]]
            if zeros.dtype != torch.int32 or list(zeros.shape) != shape:
                raise ValueError(
                    f"{name}: must be torch.int32 {shape}; got {zeros.dtype} {list(zeros.shape)}"
                )
            tensors[name] = unpack_nibbles(zeros.T).T[: len(own)].to(own.dtype) - 8
    if len(lacking) > 1:  # the end of a shard may cut one matrix off from them
        raise ValueError(f"{lacking[0]}: must be there, as in the model; got symmetric weights")
    return tensors
