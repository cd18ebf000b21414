"""An INT4 matrix or stack in a file, as compressed-tensors, GPTQ or AWQ lays it out."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._weights import Int4Weight
from .._weights.int4 import GROUP_SIZES
from .._weights.int4_layouts import WORD, from_awq, from_gptq, pack_nibbles, unpack_nibbles
from ._files import Entry
from ._ranges import dequantized
from ._stored import Stored, rows_at_a_time

Parts = tuple[Tensor, Tensor, Tensor | None]  # words, scales and zero points, each [1, N, ...]


@dataclass(frozen=True)
class StoredInt4(Stored):
    """`writer` is "compressed-tensors", "gptq", "gptq_v2" or "awq".

    Kernels need a group's columns side by side. Where an expert's down projection has them
    scattered, it `sorts` them, and gate and up put their rows in the order of its g_idx, `rows_by`.
    """

    writer: str = "compressed-tensors"
    zero_point: Entry | None = None
    g_idx: Entry | None = None
    sorts: bool = False
    rows_by: Entry | None = None

    @property
    def _by_rows(self) -> bool:
        """GPTQ and AWQ have N last."""
        return self.writer == "compressed-tensors"

    @property
    def _groups(self) -> int:
        assert self.scale is not None
        return sum(self.scale.shape[-1:] if self._by_rows else self.scale.shape[:1])

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, down, across = self.data.shape
        if self._by_rows:
            return (*stack, down, across * (WORD if self.data.dtype == "I32" else 1))
        return (WORD * across, down) if self.writer == "awq" else (across, WORD * down)

    @property
    def described(self) -> str:
        assert self.scale is not None
        zeros = " and zero points" if self.zero_point else ""
        return (
            f"int4 in groups of {self.shape[-1] // self._groups}, {self.scale.dtype} scales{zeros}"
        )

    def turned(self, transposed: bool) -> Stored:
        return self

    def _with_checked_scales(self) -> Stored:
        assert self.scale is not None
        (*stack, n, k), groups = self.shape, self._groups
        if k % WORD:
            raise self.data.error(f"K must be a multiple of {WORD}; got K = {k}")
        counts = sorted({1, *(k // size for size in GROUP_SIZES if k % size == 0)})

        def form(rows: int, columns: int) -> list[int]:
            return [*stack, rows, columns] if self._by_rows else [columns, rows]

        if list(self.scale.shape) not in (forms := [form(n, count) for count in counts]):
            raise self.scale.error(
                f"shape must be {' or '.join(map(str, forms))}, for groups of 32, 64, 128 or K; "
                f"got {list(self.scale.shape)}"
            )
        packed = self.zero_point is None or self.zero_point.dtype == "I32"
        for entry, need in (
            (self.zero_point, form(-(-n // WORD) if packed else n, groups)),
            (self.g_idx, [*stack, k]),
            (self.rows_by, [n]),
        ):
            if entry is not None and list(entry.shape) != need:
                raise entry.error(f"shape must be {need}; got {list(entry.shape)}")
        return self

    def _read(self, entry: Entry, expert: int) -> Tensor:
        """With a first axis of 1."""
        return entry.read(range(expert, expert + 1)) if len(self.shape) == 3 else entry.read()[None]

    def _converted(self, expert: int) -> Parts:
        assert self.scale is not None
        data, scale = self._read(self.data, expert), self._read(self.scale, expert)
        zeros = None if self.zero_point is None else self._read(self.zero_point, expert)
        if not self._by_rows:
            assert zeros is not None
            if self.writer == "awq":
                return from_awq(data, scale, zeros)
            if scale.shape[2] % WORD:
                raise self.data.error(f"N must be a multiple of {WORD}; got N = {scale.shape[2]}")
            return from_gptq(data, scale, zeros, None, self.writer == "gptq_v2")
        for entry, codes in ((self.data, data), (self.zero_point, zeros)):
            if entry and codes is not None and entry.dtype == "I8" and (codes + 8 >> 4).any():
                raise entry.error("every value must be from -8 to 7; got others")
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = unpack_nibbles(zeros.mT).mT[:, : data.shape[1]].to(torch.int8) - 8
        return data if data.dtype == torch.int32 else pack_nibbles(data + 8), scale, zeros

    def _columns(self, expert: int) -> Tensor | None:
        if self.g_idx is None:
            return None
        ids, groups = self._read(self.g_idx, expert)[0], self._groups
        columns, unset = _order(ids), self._by_rows and (ids == -1).all()
        in_order = torch.arange(len(ids), device="cpu") * groups // len(ids)
        if not unset and ((ids if columns is None else ids[columns]) != in_order).any():
            raise self.g_idx.error(f"must put equally many columns in each of {groups} groups")
        return columns

    def _sorted(self, expert: int) -> tuple[Parts, Tensor | None]:
        """The parts with each group's columns side by side, and those columns if they moved."""
        data, scale, zeros = self._converted(expert)
        if self.rows_by and (rows := _order(self.rows_by.read())) is not None:
            data, scale = data[:, rows], scale[:, rows]
            zeros = None if zeros is None else zeros[:, rows]
        if (columns := self._columns(expert)) is None:
            return (data, scale, zeros), None
        data = pack_nibbles(unpack_nibbles(data)[..., columns])
        return (data, scale, zeros), None if self.sorts else columns

    def _weight(self, parts: Parts) -> Int4Weight:
        assert self.scale is not None
        try:
            return Int4Weight.from_checkpoint(*parts)
        except ValueError as error:
            raise self.scale.error(str(error).partition(": ")[2]) from None

    def _require_scales(self, parts: Parts) -> None:
        """A group may be too small for a scale, but a matrix without any was never filled in."""
        assert self.scale is not None
        data, scale, zeros = parts
        if not scale.any() and self._weight((data, scale + 1, zeros)).dequantize().any():
            raise self.scale.error("must not turn non-zero codes into zeros; got only zeros")

    def matrix(self, expert: int = 0, rows: range | None = None) -> Int4Weight:
        parts, columns = self._sorted(expert)
        if self.g_idx and columns is not None:
            raise self.g_idx.error(
                "must be in order, except in the down projection of an expert whose gate and up "
                "are INT4 matrices without biases; got a permutation of K, from desc_act or "
                'actorder "group"'
            )
        self._require_scales(parts)
        return self._weight(parts)

    def _fill(self, values: Tensor) -> None:
        step = rows_at_a_time(self.shape[-2:])
        for expert, matrix in enumerate(values.view(-1, *self.shape[-2:])):
            (data, scale, zeros), columns = self._sorted(expert)
            self._require_scales((data, scale, zeros))
            places = slice(None) if columns is None else columns.to(values.device)
            for first in range(0, len(matrix), step):
                rows = slice(first, first + step)
                parts = data[:, rows], scale[:, rows], None if zeros is None else zeros[:, rows]
                weight = self._weight(parts).to(values.device)
                matrix[rows, places] = dequantized(self.data, weight, values.dtype)[0]


def _order(g_idx: Tensor) -> Tensor | None:
    """The columns, group by group. None if they lie so already."""
    return None if (g_idx.diff() >= 0).all() else g_idx.argsort(stable=True)
