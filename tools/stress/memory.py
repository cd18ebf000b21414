"""Where a case's tensors lie on the device: between guard bands, or each in its own allocation."""

import math
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

GUARD_BYTES, ARENA_BYTES, POISON = 4096, 64 << 20, 0xFF  # 0xFF reads as NaN and as -1


class ArenaFull(Exception):
    """The case must start again. The arena is larger after the next `clear`."""


def _bytes_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _laid_over(buffer: Tensor, start: int, like: Tensor) -> Tensor:
    """`like`'s layout from byte `start`. It is no view, so autograd sees a tensor of its own."""
    offset = start // like.element_size() + int(like.storage_offset())
    empty = torch.empty(0, dtype=like.dtype, device=buffer.device)
    return empty.set_(buffer.untyped_storage(), offset, like.shape, like.stride())  # type: ignore[call-overload, unused-ignore]


class Memory:
    """An allocation for each tensor and nothing written to outputs, as a sanitizer needs."""

    def __init__(self, device: str) -> None:
        self.device = device

    def clear(self) -> None:
        """Forgets the last case's tensors."""

    def put(self, name: str, tensor: Tensor, writable: bool = False) -> Tensor:
        """A CPU tensor on the device, with its strides and its offset in its storage."""
        return _laid_over(_bytes_of(tensor).to(self.device, copy=True), 0, tensor)

    def new(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def run(self, call: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
        """`call`'s results, on the CPU."""
        return [result.detach().cpu() for result in call()]


class GuardedMemory(Memory):
    """One poisoned arena, in which nothing but the outputs' elements may change.

    A case costs one copy each way and one wait, which matters when processes share a GPU.
    """

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self._size, self._arena = ARENA_BYTES, torch.empty(0)
        self.clear()

    def clear(self) -> None:
        if len(self._arena) < self._size:
            self._arena = torch.empty(self._size, dtype=torch.uint8, device=self.device)
            self._before, self._after = (
                torch.empty(self._size, dtype=torch.uint8, pin_memory=self.device != "cpu")
                for _ in "ba"
            )
        self._used, self._running = 0, False
        self._regions: list[tuple[str, int, int]] = []
        self._outputs: list[Tensor] = []

    def _reserve(self, name: str, size: int) -> int:
        """Starts are multiples of 16 bytes, and often of no more."""
        start = self._used + GUARD_BYTES + 16 * (len(self._regions) % 3)
        end = (start + size + GUARD_BYTES + 255) // 256 * 256
        if end > len(self._arena):
            self._size = 2 * len(self._arena)
            raise ArenaFull(name)
        self._before[self._used : end] = POISON
        if self._running:
            self._arena[self._used : end].fill_(POISON)
        self._used = end
        self._regions.append((name, start, size))
        return start

    def put(self, name: str, tensor: Tensor, writable: bool = False) -> Tensor:
        data = _bytes_of(tensor)
        start = self._reserve(name, len(data))
        self._before[start : start + len(data)] = data
        placed = _laid_over(self._arena, start, tensor)
        if writable:
            self._outputs.append(placed)
        return placed

    def new(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        start = self._reserve(name, math.prod(shape) * dtype.itemsize)
        like = torch.empty(shape, dtype=dtype, device="meta")
        self._outputs.append(_laid_over(self._arena, start, like))
        return self._outputs[-1]

    def run(self, call: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
        """What the wrappers allocate comes from the arena too, so gradients also have guards."""

        def new_empty(like: Tensor, *size: Any, dtype: torch.dtype | None = None) -> Tensor:
            shape = size if isinstance(size[0], int) else tuple(size[0])
            return self.new(f"an allocation {list(shape)}", shape, dtype or like.dtype)

        def new_zeros(like: Tensor, *size: Any, dtype: torch.dtype | None = None) -> Tensor:
            return new_empty(like, *size, dtype=dtype).zero_()

        def empty_like(like: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
            return new_empty(like, like.shape, dtype=dtype)

        self._arena[: self._used].copy_(self._before[: self._used], non_blocking=True)
        self._running = True
        with (
            patch.object(torch.Tensor, "new_empty", new_empty),
            patch.object(torch.Tensor, "new_zeros", new_zeros),
            patch.object(torch, "empty_like", empty_like),
        ):
            results = call()
        self._after[: self._used].copy_(self._arena[: self._used])
        self._assert_only_outputs_changed()
        arena = self._arena.data_ptr()
        return [
            _laid_over(self._after, 0, result)
            if result.untyped_storage().data_ptr() == arena
            else result.detach().cpu()
            for result in results
        ]

    def _assert_only_outputs_changed(self) -> None:
        for output in self._outputs:
            bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[output.element_size()]
            before, after = (_laid_over(b, 0, output) for b in (self._before, self._after))
            before.view(bits).copy_(after.view(bits))
        old, new = (buffer[: self._used].numpy() for buffer in (self._before, self._after))
        if np.array_equal(old.view(np.int64), new.view(np.int64)):
            return
        changed = np.flatnonzero(old != new)
        first = int(changed[0])
        name, start, size = min(self._regions, key=lambda r: max(r[1] - first, first - r[1] - r[2]))
        raise AssertionError(
            f"stray write: {len(changed)} bytes changed outside the outputs, "
            f"the first at byte {first - start} of {name}, which has {size}"
        )
