"""A process group, and the collectives that the layer needs of it."""

from typing import TypeAlias

import torch
import torch.distributed as dist  # which has little more than `is_available` in some builds
from torch import Tensor

from .._runtime.library import unrecorded

ProcessGroup: TypeAlias = "dist.ProcessGroup | None"


class Group:
    def __init__(self, group: ProcessGroup) -> None:
        if not dist.is_available():
            raise RuntimeError("this build of torch has no torch.distributed")
        if not dist.is_initialized():
            raise ValueError(
                "group: needs torch.distributed.init_process_group to have been called; got none"
            )
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ValueError(
                f"group: must be None or a process group that holds this process; got {group!r}"
            )
        self._group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        pairs = (pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self._backends = {device: backend for device, backend in pairs}

    @property
    def runs_on_host(self) -> bool:
        """Whether every collective makes the host wait anyway."""
        return set(self._backends.values()) == {"gloo"}

    def check_device(self, name: str, tensor: Tensor) -> None:
        if tensor.device.type not in self._backends:
            raise ValueError(
                f"{name}: must be on a device that the group serves, "
                f"{' or '.join(self._backends)}; got {tensor.device}"
            )

    def message_device(self, hint: object) -> torch.device:
        """Where small messages go. All ranks choose the same back end, whatever their `hint`."""
        if "cpu" in self._backends:
            return torch.device("cpu")
        return hint.device if isinstance(hint, Tensor) and hint.is_cuda else torch.device("cuda")

    def _through_host(self, tensor: Tensor) -> bool:
        # gloo moves host memory. Copying here keeps to the caller's stream, and to its CPU paths.
        return tensor.is_cuda and self._backends["cuda"] == "gloo"

    def all_reduce(self, values: Tensor) -> None:
        """Sums contiguous `values` over the ranks, in place."""
        staged = values.cpu() if self._through_host(values) else values
        with unrecorded():
            dist.all_reduce(staged, group=self._group)
        if staged is not values:
            values.copy_(staged)

    def all_to_all(self, rows: Tensor, sent: list[int], out: Tensor, received: list[int]) -> Tensor:
        """Sends `sent[r]` rows to each rank r, and fills `out` with `received[r]` from each."""
        staged = out
        if self._through_host(rows):
            rows, staged = rows.cpu(), torch.empty(out.shape, dtype=out.dtype, device="cpu")
        with unrecorded():
            dist.all_to_all_single(staged, rows.contiguous(), received, sent, group=self._group)
        return out if staged is out else out.copy_(staged)

    def swap(self, rows: Tensor) -> list[list[int]]:
        """Sends row r of some integers to rank r, and waits for each rank's row."""
        ones = [1] * self.size
        return self.all_to_all(rows, ones, rows.new_empty(rows.shape), ones).tolist()
