"""One case: its random choices, which also describe it, and its way to the device."""

import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from checking import misaligned, strided
from torch import Tensor

from grouped_moe_gemm._runtime.forcing import forced_kernel, portable_kernels

from .memory import Memory

EDGES = (8, 16, 24, 32, 64, 96, 128, 144, 160, 192, 256, 320, 384, 512, 1024)
VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "misaligned": misaligned,
    "strided": strided,
    "spaced": lambda tensor: strided(tensor, 0),
    "turned": lambda tensor: tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor,
}


def extremes(dtype: torch.dtype, size: int) -> list[int]:
    """Values around and far outside [0, size). Some look valid once cut to 16 or 32 bits."""
    limits = torch.iinfo(dtype)
    values = [-1, -5, size, size + 1, 2**16, 2**30, 2**31, 2**32, 2**32 + 1, 1 - 2**32]
    return [v for v in (*values, limits.min, limits.max) if limits.min <= v <= limits.max]


class Trial:
    """`pinned` fixes choices by name, which is how a case is aimed at one kernel."""

    def __init__(self, memory: Memory, seed: str, pinned: Mapping[str, Any] | None = None) -> None:
        self.memory, self.random, self.pinned = memory, random.Random(seed), pinned or {}
        self.choices: dict[str, Any] = {}
        self._seed = seed
        self.on_gpu = memory.device != "cpu"
        torch.default_generator.manual_seed(self.random.getrandbits(63))
        memory.clear()
        self.portable = self.chance("portable", 0.35)
        self.kernel = self.pinned.get("kernel", "")
        self._views = self.chance("views", 0.3)

    def __str__(self) -> str:
        shown = (f"{k}={v}" for k, v in self.choices.items() if v is not False or "quantize" in k)
        return ", ".join(shown).replace("torch.", "")

    def note(self, name: str, value: Any) -> Any:
        self.choices[name] = self.pinned.get(name, value)
        return self.choices[name]

    def pick(self, name: str, options: Sequence[Any]) -> Any:
        return self.note(name, self.random.choice(options))

    def chance(self, name: str, share: float) -> bool:
        return self.note(name, self.random.random() < share)

    def chance_apart(self, name: str, share: float) -> bool:
        """Leaves the case's other choices as they would be without this one."""
        return self.note(name, random.Random(f"{name} {self._seed}").random() < share)

    def draw(self, most: int, least: int = 0) -> int:
        """Mostly small, and often beside the edge of a tile."""
        edges, kind = [edge for edge in EDGES if least <= edge <= most], self.random.random()
        if kind < 0.35 and edges:
            return self.random.choice(edges) + self.random.choice([-1, 0, 1])
        top = most if kind < 0.6 else least + (most - least) // 6
        return self.random.randint(least, max(top, least))

    def size(self, name: str, most: int, least: int = 1, step: int = 1) -> int:
        """A width: a multiple of `step`, and more often than not of 8 or more."""
        step = max(step, self.random.choice([1, 1, 8, 16, 32, 32]))
        size = max(self.draw(most, least), least)
        return self.note(name, size + -size % step)

    def counts(self, name: str, total: int) -> list[int]:
        """The sizes of ragged groups, of about `total` at most."""
        groups = self.random.choice([1, 2, 3, 3, 4, 5, 8, 8, 35, 70])
        most = max(total // groups, 2)
        return self.note(
            name, [0 if self.random.random() < 0.2 else self.draw(most) for _ in range(groups)]
        )

    def spoil(self, values: list[int], dtype: torch.dtype, size: int) -> list[int]:
        hostile = [*extremes(dtype, size), 0, size // 2]
        hostile = [value for value in hostile if value <= torch.iinfo(dtype).max]
        return [self.random.choice(hostile) if self.random.random() < 0.3 else v for v in values]

    def _viewed(self, name: str, tensor: Tensor) -> Tensor:
        if self._views and tensor.dim() and tensor.numel() and self.random.random() < 0.4:
            return VIEWS[self.pick(f"{name} view", list(VIEWS))](tensor)
        return tensor

    def put(self, name: str, value: Any, writable: bool = False) -> Any:
        """An argument as the call gets it. A tensor may become an awkward view."""
        if isinstance(value, Tensor):
            return self.memory.put(name, self._viewed(name, value.detach()), writable)
        if hasattr(value, "_part"):
            parts = (p if p is None else self.memory.put(name, p) for p in value.raw_arguments)
            return value._part(tuple(parts))
        return value

    def out(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if not self._views:
            return self.memory.new(name, shape, dtype)
        poison = torch.full((torch.Size(shape).numel() * dtype.itemsize,), 0xFF, dtype=torch.uint8)
        return self.put(name, poison.view(dtype).view(*shape), writable=True)

    def maybe_out(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
        return self.out("out", shape, dtype) if self.chance("out", 0.7) else None

    def workspace(self, size: int) -> Tensor:
        dirt = self.pick("workspace", ["untouched", "zeros", "random", "small integers"])
        if dirt == "untouched":
            return self.memory.new("workspace", (size,), torch.uint8)
        low, high = {"zeros": (0, 1), "random": (-(2**31), 2**31), "small integers": (0, 9)}[dirt]
        words = torch.randint(low, high, (1021,), dtype=torch.int32).repeat(size // 4084 + 1)
        return self.memory.put("workspace", words.view(torch.uint8)[:size].clone(), True)

    def run(self, call: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
        """A path that was drawn, and not pinned, gives way if it does not suit the call."""
        try:
            return self._run_forced(call)
        except ValueError as error:
            if self.pinned.get("kernel") or not str(error).startswith("forced kernel: "):
                raise
        self.kernel = self.choices["kernel"] = ""
        return self._run_forced(call)

    def _run_forced(self, call: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
        """Backward runs on this thread too, where kernels are forced."""
        with ExitStack() as stack:
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            if self.kernel:
                stack.enter_context(forced_kernel(self.kernel))
            if self.portable:
                stack.enter_context(portable_kernels())
            return self.memory.run(call)
