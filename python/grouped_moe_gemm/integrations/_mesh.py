"""Gives each rank of a device mesh its share of a model's experts, as DTensors."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._weights import Int4Weight, QuantizedWeight
from ._activation import activation_of


class ExpertMesh:
    def __init__(self, mesh: Any) -> None:
        if not isinstance(mesh, dist.DeviceMesh) or mesh.ndim != 1:
            raise ValueError(f"device_mesh: must be a DeviceMesh with one axis; got {mesh!r}")
        self._mesh = mesh

    def check(self, experts: dict[str, Any]) -> None:
        """`experts` has the module of each weight."""
        for name, module in experts.items():
            if (count := len(module.down_proj)) % self._mesh.size():
                raise ValueError(
                    f"device_mesh: its size must divide the {count} experts of {name}; "
                    f"got {self._mesh.size()}"
                )
            interleaved = module.has_gate and not module.is_concatenated
            normed = getattr(module, "has_post_expert_norm", False)
            if normed or activation_of(module, module.has_gate, interleaved) is None:
                raise ValueError(
                    f"device_mesh: needs experts that fused_experts computes; "
                    f"got a {type(module).__name__} with another activation or a norm"
                )

    def share(self, count: int) -> range:
        each, rank = count // self._mesh.size(), self._mesh.get_local_rank()
        return range(rank * each, (rank + 1) * each)

    def sharded(self, local: Tensor) -> Any:
        from torch.distributed.tensor import DTensor, Shard

        return DTensor.from_local(local, self._mesh, [Shard(0)])

    def in_one_form(self, weight: QuantizedWeight) -> QuantizedWeight:
        """The reader drops zero points and row scales that say nothing. Other ranks' may matter."""
        data, scale, row_scale = weight.raw_arguments
        zero_points = isinstance(weight, Int4Weight) and not weight.symmetric
        sizes = [zero_points, 0 if row_scale is None else row_scale.shape[1]]
        most = torch.tensor(sizes, device=self._mesh.device_type)
        dist.all_reduce(most, dist.ReduceOp.MAX, self._mesh.get_group())
        any_zero_points, row_scales = most.tolist()
        if row_scale is not None and row_scales > sizes[1]:
            wider = row_scale.repeat_interleave(row_scales // sizes[1], 1)
            weight = weight._part((data, scale, wider))
        if any_zero_points and isinstance(weight, Int4Weight):
            return weight._with_zero_points()
        return weight
