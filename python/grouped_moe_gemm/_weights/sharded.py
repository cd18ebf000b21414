"""Packed experts inside a DTensor. This module is imported on first use, as DTensor is slow to."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.tensor import DTensor, Placement, Replicate, distribute_tensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from .tensor import local_of, require_parts

_ABSENT, _FITS, _MISFITS = range(3)


def distributed(
    local: Tensor, mesh: Any, placements: Sequence[Placement], shape: Sequence[int]
) -> DTensor:
    """A contiguous DTensor of `shape`, whose shards need not be equal."""
    size = torch.Size(shape)
    stride: Any = make_contiguous_strides_for(size)
    return DTensor.from_local(local, mesh, placements, shape=size, stride=stride)


def sharded_like(weight: Any, local: Tensor) -> DTensor:
    """`local` has something for each of the experts that this rank holds of `weight`."""
    shape = weight.shape[0], *local.shape[1:]
    return distributed(local, weight.device_mesh, weight.placements, shape)


def held_range(weight: Any) -> range:
    """The experts that this rank holds."""
    (count, *_), (first, *_) = compute_local_shape_and_global_offset(
        weight.shape, weight.device_mesh, weight.placements
    )
    return range(first, first + count)


def sharded_parts(weight: Any) -> dict[str, Tensor]:
    return {name: sharded_like(weight, part) for name, part in local_of(weight).parts.items()}


def local_parts(key: str, weight: Any, given: dict[str, Any]) -> dict[str, Tensor]:
    """This rank's shards of a state dict's parts for `weight`.

    Unless they are DTensors, they are those of the mesh's first rank, and all ranks must call this.
    torch's `broadcast_from_rank0` brings the others only tensors that are parameters or buffers.
    """
    own, mesh = sharded_parts(weight), weight.device_mesh
    if given and all(isinstance(part, DTensor) for part in given.values()):
        require_parts(key, local_of(weight), own, given)
        return {
            n: part.redistribute(mesh, weight.placements).to_local() for n, part in given.items()
        }

    def from_first(tensor: Tensor) -> Tensor:
        return distribute_tensor(tensor, mesh, [Replicate()] * mesh.ndim).to_local()

    verdicts, failure = [_FITS if name in given else _ABSENT for name in own], None
    try:
        require_parts(key, local_of(weight), own, given)
    except ValueError as error:
        verdicts, failure = [_MISFITS] * len(own), error
    verdicts = from_first(torch.tensor(verdicts)).tolist()
    if _MISFITS in verdicts:
        raise failure or ValueError(f"{key}: the first rank's is not packed like the model's")
    held, found = held_range(weight), {}
    for (name, like), verdict in zip(own.items(), verdicts, strict=True):
        if verdict == _FITS:
            whole = torch.empty(like.shape, dtype=like.dtype, device=mesh.device_type)
            if name in given and not failure:
                whole.copy_(given[name])
            found[name] = from_first(whole)[held.start : held.stop].clone()
    return found
