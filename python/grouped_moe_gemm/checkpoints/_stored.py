"""Joins each weight of a checkpoint to its scales, under the name that its 16-bit form has."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from .._weights import FORMATS, Fp8Weight, Mxfp4Weight, Nvfp4Weight, QuantizedWeight, Weight
from .._weights.fp8 import FP8_BLOCK
from .._weights.mxfp4 import MX_BLOCK
from .._weights.nvfp4 import NVFP4_BLOCK
from ._files import Entry, Files
from ._ranges import converted, dequantized, largest_of
from ._scheme import CONFIG, MODELOPT_CONFIG, read_config

FLOATS = ("BF16", "F16", "F32", "F64")
_EXPONENTS = ("F8_E8M0", "U8")
_CODES = ("U8", "I8")
_PACKED = re.compile(r"(?<=weight)_packed$|(?<=_proj)_blocks$")
_JOINED = re.compile(r"gate_up_proj|input_linear")
# Values converted at a time, so that a large embedding or lm_head needs no large temporary.
_CHUNK = 1 << 20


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
        if self.scale is None:
            return stored
        *stack, n, k = shape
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
        got = list(stored._oriented(self.scale))
        for format, shapes in forms.items():
            if tuple(got) in shapes:
                outer = self.scale if format == "tensor" else self.global_scale
                halves = outer is not None and outer.shape in pair
                return replace(stored, format=format, halves=halves)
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
            if self.scale.dtype in _EXPONENTS:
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
        step = max(_CHUNK // max(math.prod(shape[1:]), 1), 1)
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
        wiped = self.quantized and dtype != torch.float32 and largest_of(values) == 0
        if wiped and (largest := largest_of(self.expanded(device, torch.float32))):
            raise self.data.error(
                f"its scale must not turn it into zeros in {dtype}; "
                f"got magnitudes up to {largest:.6g}"
            )
        return values


def _scale_keys(name: str) -> list[str]:
    """The names that writers give to a weight's scales."""
    if name.endswith("weight"):
        return [f"{name}_scale", f"{name}_scale_inv", f"{name.removesuffix('weight')}scale"]
    return [f"{name}{end}" for end in ("_scales", "_scale", "_scale_inv", "_weight_scale")]


def _global_scale_keys(name: str) -> list[str]:
    return [f"{name}{end}" for end in ("_scale_2", "_global_scale", "_weight_scale_2")]


class Catalogue:
    """A checkpoint's tensors, with scales and packing out of sight."""

    def __init__(self, folder: Path) -> None:
        self.config, self._declared = read_config(folder)
        self.config_file, self.files = folder / CONFIG, Files(folder)
        self._data = {_PACKED.sub("", key): entry for key, entry in self.files.entries.items()}
        for name, entry in list(self._data.items()):
            if entry.dtype in (*_CODES, "F8_E4M3"):
                for key in (*_scale_keys(name), *_global_scale_keys(name)):
                    self._data.pop(key, None)

    @property
    def names(self) -> list[str]:
        return list(self._data)

    def __contains__(self, name: str) -> bool:
        return name in self._data

    def entry(self, name: str) -> Entry:
        if name not in self._data:
            raise self.files.missing(name)
        return self._data[name]

    def _first(self, keys: list[str]) -> Entry | None:
        return next((self.files.entries[key] for key in keys if key in self.files.entries), None)

    def weight(self, name: str) -> Stored:
        """The tensor `name`, which stands for real numbers. Its shape is not yet checked."""
        data = self.entry(name)
        if data.dtype in FLOATS:
            if self._declared and (scale := self._first([f"{name}_scale", f"{name}_scale_inv"])):
                raise data.error(f"has {scale.key}, so must be quantised; got {data.dtype}")
            return Stored(data)
        if data.dtype not in (*_CODES, "F8_E4M3"):
            raise data.error(f"dtype must be BF16, F16, F32, F8_E4M3 or U8; got {data.dtype}")
        if not self._declared:
            raise data.error(
                f"is quantised ({data.dtype}), but neither {CONFIG} nor {MODELOPT_CONFIG} "
                f"names a quantisation scheme"
            )
        axes = (3, 4) if data.key.endswith("_blocks") else (2, 3)
        if len(data.shape) not in axes or not data.nbytes:
            raise data.error(f"shape must be a matrix's or a stack's; got {list(data.shape)}")
        module = name.removesuffix("weight")
        if extra := self._first([f"{module}pre_quant_scale", f"{module}weight_g_idx"]):
            raise extra.error("unknown quantisation scheme: inputs are rescaled or reordered")

        def required(keys: list[str]) -> Entry:
            if (found := self._first(keys)) is None:
                raise data.error(f"its scale is missing: there is no {' or '.join(keys)}")
            return found

        def require_dtype(entry: Entry, dtypes: tuple[str, ...]) -> None:
            if entry.dtype not in dtypes:
                raise entry.error(f"dtype must be {' or '.join(dtypes)}; got {entry.dtype}")

        scale = required(_scale_keys(name))
        if data.dtype == "F8_E4M3":
            require_dtype(scale, (*FLOATS, *_EXPONENTS))
            match scale.shape:
                case (*stack, down, 1, across, 1) if len(stack) + 2 == len(data.shape):
                    scale = scale._replace(shape=(*stack, down, across))  # ModelOpt's blocks
            return Stored(data, "block", scale)
        require_dtype(scale, ("F8_E4M3", *_EXPONENTS))
        if scale.dtype in _EXPONENTS and not self._first(_global_scale_keys(name)):
            return Stored(data, "mxfp4", scale)
        global_scale = required(_global_scale_keys(name))
        require_dtype(scale, ("F8_E4M3", "U8"))
        require_dtype(global_scale, FLOATS)
        return Stored(data, "nvfp4", scale, global_scale)

    def bias(self, name: str, shape: tuple[int, ...]) -> Stored:
        """An expert's [N] or a stack's [E, N], checked, as a weight with K = 1."""
        data = self.entry(name)
        if data.dtype not in FLOATS:
            raise data.error(f"dtype must be {' or '.join(FLOATS)}; got {data.dtype}")
        Stored(data).checked(shape)
        return Stored(data._replace(shape=(*shape, 1)))
