"""A weight that lies in a checkpoint's files with its scales: its shape, checks and values."""

import math
import re
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._weights import FORMATS, Fp8Weight, Mxfp4Weight, Nvfp4Weight, QuantizedWeight, Weight
from .._weights.fp8 import FP8_BLOCK
from .._weights.mxfp4 import MX_BLOCK
from .._weights.nvfp4 import NVFP4_BLOCK
from ._files import Entry
from ._ranges import converted, dequantized, largest_of

EXPONENTS = ("F8_E8M0", "U8")
_JOINED = re.compile(r"gate_up_proj|input_linear")
# Values converted at a time, so that a large embedding or lm_head needs no large temporary.
_CHUNK = 1 << 20


def rows_at_a_time(shape: tuple[int, ...]) -> int:
    return max(_CHUNK // max(math.prod(shape[1:]), 1), 1)


@dataclass(frozen=True)
class Stored:
    """A tensor, or a quantised matrix or stack of matrices, not yet read.

    `format` is "plain", a key of `FORMATS`, or FP8's "tensor", "channel" or "block". A
    `transposed` stack lies in its file as [E, K, N]. With `halves`, gate and up are joined but have
    a tensor or global scale each.
    """

    data: Entry
    format: str = "plain"
    scale: Entry | None = None
    global_scale: Entry | None = None
    transposed: bool = False
    halves: bool = False

    @property
    def quantized(self) -> bool:
        return self.format != "plain"

    @property
    def described(self) -> str:
        """What matrices must share to be stacked or joined."""
        return f"{self.format} with a scale each for gate and up" if self.halves else self.format

    @property
    def in_blocks(self) -> bool:
        """gpt-oss's [..., N, K/32, 16], which is never transposed."""
        return self.quantized and self.data.key.endswith("_blocks")

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.data, self.scale, self.global_scale) if part)

    @property
    def shape(self) -> tuple[int, ...]:
        """In values, and as [..., N, K] even if it is `transposed`."""
        shape = self._oriented(self.data)
        format = FORMATS.get(self.format)
        return (*shape[:-1], format._values_per_byte * shape[-1]) if format else shape

    def _oriented(self, entry: Entry) -> tuple[int, ...]:
        shape = entry.shape
        if entry is self.data and self.in_blocks:
            return (*shape[:-2], shape[-2] * shape[-1])
        return (shape[0], shape[2], shape[1]) if self.transposed and len(shape) == 3 else shape

    def turned(self, transposed: bool) -> "Stored":
        return replace(self, transposed=transposed and not self.in_blocks)

    def checked(self, shape: tuple[int, ...], transposed: bool = False) -> "Stored":
        """Itself, known to have `shape` and scales that fit. FP8's granularity is settled here."""
        stored = self.turned(transposed)
        if stored.shape != shape:
            need, got = list(shape), list(stored.shape)
            if stored.transposed and len(got) == 3:
                need[-2:], got[-2:] = need[:-3:-1], got[:-3:-1]
            unit = " in values" if self.quantized else ""
            raise self.data.error(f"shape must be {need}{unit}; got {got}")
        return stored._with_checked_scales()

    def _with_checked_scales(self) -> "Stored":
        if self.scale is None:
            return self
        *stack, n, k = self.shape
        single = [(), (1,), (*stack,), (*stack, 1), (*stack, 1, 1)]
        pair = [(*stack, 2)] if _JOINED.search(self.data.key) and n % 2 == 0 else []
        if self.global_scale and self.global_scale.shape not in single + pair:
            raise self.global_scale.error(
                f"shape must be {stack}, one value a matrix"
                f"{f', or {[*stack, 2]}, for gate and up' if pair else ''}; "
                f"got {list(self.global_scale.shape)}"
            )
        if self.format in FORMATS:
            if k % (block := FORMATS[self.format]._block_k):
                raise self.data.error(f"K must be a multiple of {block}; got K = {k}")
            forms = {self.format: [(*stack, n, k // block)]}
        else:
            down, across = -(-n // FP8_BLOCK), -(-k // FP8_BLOCK)
            forms = {
                "block": [(*stack, down, across)],
                "channel": [(*stack, n, 1), (*stack, n)],
                "tensor": [(*stack,), *single, *pair],
            }
        got = list(self._oriented(self.scale))
        for format, shapes in forms.items():
            if tuple(got) in shapes:
                outer = self.scale if format == "tensor" else self.global_scale
                halves = outer is not None and outer.shape in pair
                return replace(self, format=format, halves=halves)
        needs = " or ".join(f"{list(shapes[0])} ({format})" for format, shapes in forms.items())
        raise self.scale.error(f"shape must be {needs}; got {got}")

    def matrix(self, expert: int = 0, rows: range | None = None) -> Weight:
        """One expert of a stack, or `rows` of a lone matrix, as [1, N, K] on the CPU."""
        stacked = len(self.shape) == 3
        n, k = self.shape[-2:]
        rows = range(n) if rows is None else rows

        def read(entry: Entry, span: range | None) -> Tensor:
            if math.prod(entry.shape) == 1:
                return entry.read()
            tensor = entry.read(range(expert, expert + 1) if stacked else span)
            return tensor.mT if self.transposed and tensor.dim() == 3 else tensor

        data = read(self.data, rows).reshape(1, len(rows), -1)
        if self.scale is None:
            return data
        blocks = range(rows.start // FP8_BLOCK, -(-rows.stop // FP8_BLOCK))
        scale = read(self.scale, {"block": blocks, "tensor": None}.get(self.format, rows))
        outer = (1, 2) if self.halves else (1,)
        factor = None if self.global_scale is None else read(self.global_scale, None)
        # Single blocks may be too small for a scale, but a matrix without any was never filled in.
        if factor is not None and not scale.view(torch.uint8).any() and (data & 0x77).any():
            raise self.scale.error("must not turn non-zero codes into zeros; got only zeros")
        try:
            if self.format == "mxfp4":
                return Mxfp4Weight.from_checkpoint(
                    data.view(torch.uint8), scale.reshape(1, len(rows), k // MX_BLOCK)
                )
            if self.global_scale is not None and factor is not None:
                factor = factor.double().reshape(outer)  # an FP64 divisor is rounded only once
                divides = self.global_scale.key.endswith("_global_scale")
                return Nvfp4Weight.from_checkpoint(
                    data.view(torch.uint8),
                    scale.reshape(1, len(rows), k // NVFP4_BLOCK),
                    (1 / factor if divides else factor).float(),
                )
            if self.scale.dtype in EXPONENTS:
                scale = scale.view(torch.float8_e8m0fnu)
            form = {"block": (1, len(blocks), -1), "channel": (1, -1), "tensor": outer}[self.format]
            return Fp8Weight.from_checkpoint(
                data, scale.float().reshape(form), granularity=self.format
            )
        except ValueError as error:
            argument, _, cause = str(error).partition(": ")
            culprit = {"data": self.data, "global_scale": self.global_scale}.get(argument)
            raise (culprit or self.scale).error(cause) from None

    def expanded(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The values, as an ordinary tensor."""
        shape = self.shape
        if not self.quantized and (not shape or math.prod(shape) <= _CHUNK):
            return converted(self.data, self.data.read(), device, dtype)
        values = torch.empty(shape, dtype=dtype, device=device)
        self._fill(values)
        wiped = self.quantized and dtype != torch.float32 and largest_of(values) == 0
        if wiped and (largest := largest_of(self.expanded(device, torch.float32))):
            raise self.data.error(
                f"its scale must not turn it into zeros in {dtype}; "
                f"got magnitudes up to {largest:.6g}"
            )
        return values

    def _fill(self, values: Tensor) -> None:
        shape, device, dtype = self.shape, values.device, values.dtype
        step = rows_at_a_time(shape)
        if self.quantized and len(shape) == 3:
            step = 1
        elif self.quantized:
            step = shape[0] if self.halves else -(-step // FP8_BLOCK) * FP8_BLOCK
        for first in range(0, shape[0], step):
            span = range(first, min(first + step, shape[0]))
            if not self.quantized:
                values[first : span.stop] = converted(
                    self.data, self.data.read(span), device, dtype
                )
                continue
            weight = self.matrix(first) if len(shape) == 3 else self.matrix(rows=span)
            assert isinstance(weight, QuantizedWeight)
            values[first : span.stop] = dequantized(self.data, weight.to(device), dtype)[0]
