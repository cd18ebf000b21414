"""Quantised expert weights. They keep the checkpoint's own layout, so loading repacks nothing."""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ._formats import nvfp4
from ._formats.operand import FP8_BLOCK, MX_BLOCK, Operand
from ._formats.ranges import check_range, has_nan
from ._quantize import quantize_nvfp4
from ._runtime.library import packed, require_tensor

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_CODES = (torch.uint8, torch.float4_e2m1fn_x2)
_E4M3 = torch.float8_e4m3fn
RawWeight = tuple[Tensor, Tensor | None, Tensor | None]
_Weight = TypeVar("_Weight", bound="QuantizedWeight")


def _check(
    name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], like: Tensor | None = None
) -> None:
    require_tensor(name, tensor)
    if tensor.dtype not in dtypes:
        raise ValueError(
            f"{name}: dtype must be {' or '.join(map(str, dtypes))}; got {tensor.dtype}"
        )
    if like is None and tensor.dim() != 3:
        raise ValueError(
            f"{name}: must have the three axes [E, N, K]; got shape {list(tensor.shape)}"
        )
    if like is not None and tensor.device != like.device:
        raise ValueError(
            f"{name}: must be on the device of data, {like.device}; got {tensor.device}"
        )


def _check_values(name: str, valid: Tensor, need: str) -> None:
    if not valid.is_meta and not valid.all():
        raise ValueError(f"{name}: {need}; {int((~valid).sum())} of {valid.numel()} are not")


def _check_blocks(name: str, k: int, block: int) -> None:
    if k % block:
        raise ValueError(
            f"{name}: there is a scale for each {block} values, "
            f"so K must be a multiple of {block}; got K = {k}"
        )


def _packed(name: str, tensor: Tensor, in_place: bool) -> Tensor:
    result = packed(tensor)
    if in_place and result is not tensor:
        raise ValueError(
            f"{name}: must be contiguous and 16-byte aligned to be read in place; got strides "
            f"{list(tensor.stride())} at storage offset {tensor.storage_offset()}"
        )
    return result


def _fp4_tensors(
    data: Tensor, scale: Tensor, scale_dtype: torch.dtype, block: int, largest: int, in_place: bool
) -> tuple[Tensor, Tensor]:
    """Checked codes and scales, as uint8."""
    _check("data", data, _CODES)
    _check("scale", scale, (scale_dtype, torch.uint8), like=data)
    experts, n, row_bytes = data.shape
    _check_blocks("data", 2 * row_bytes, block)
    if scale.shape != (shape := (experts, n, 2 * row_bytes // block)):
        raise ValueError(
            f"scale: shape must be [E, N, K/{block}] = {list(shape)}; got {list(scale.shape)}"
        )
    scale = _packed("scale", scale.view(torch.uint8), in_place)
    if not in_place:
        _check_values("scale", scale <= largest, f"every byte must be from 0x00 to 0x{largest:02X}")
    return _packed("data", data.view(torch.uint8), in_place), scale


def _fp32_scale(name: str, scale: Tensor, in_place: bool) -> Tensor:
    if in_place:
        if scale.dtype != torch.float32:
            raise ValueError(
                f"{name}: dtype must be torch.float32 to be read in place; got {scale.dtype}"
            )
        return _packed(name, scale.detach(), in_place)
    scale = packed(scale.detach().float())
    _check_values(name, scale.isfinite(), "every value must be finite")
    return scale


def _by_rows(scale: Tensor) -> Tensor:
    """[E, parts], each for an equal run of rows."""
    return scale[:, None] if scale.dim() == 1 else scale.flatten(1)


def _finite_magnitudes(values: Tensor) -> Tensor:
    magnitudes = values.abs()
    _check_values("weight", magnitudes.isfinite(), "every value must be finite")
    return magnitudes


class QuantizedWeight:
    """What the three formats share. Make one with a subclass's `from_checkpoint` or `quantize`.

    `from_checkpoint(..., in_place=True)` is for tensors that their owner fills or overwrites later:
    it checks no value, and refuses a tensor that it would have to copy.
    """

    _e4m3_part: int | None = None  # which of the raw arguments is E4M3

    def __init__(self, _operand: Operand, _values_per_byte: int) -> None:
        experts, n, row_bytes = _operand.data.shape
        self._arguments: RawWeight = _operand[:]  # a plain tuple, which is quicker to index
        self._shape = torch.Size((experts, n, row_bytes * _values_per_byte))
        self._concatenated = False

    @property
    def shape(self) -> torch.Size:
        """[E, N, K], in values."""
        return self._shape

    @property
    def device(self) -> torch.device:
        return self._arguments[0].device

    @property
    def raw_arguments(self) -> RawWeight:
        """(data, scale, row scale), as the raw ops take a weight. They are not copies."""
        return self._arguments

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The values, [E, N, K]."""
        if not dtype.is_floating_point:
            raise ValueError(f"dtype: must be a floating-point type; got {dtype}")
        values = torch.empty(self._shape, dtype=dtype, device=self.device)
        for expert in range(len(values)):
            values[expert] = Operand(*self._arguments).expert(expert)
        return values

    def to(self: _Weight, device: torch.device | str | int) -> _Weight:
        """The same weight on `device`."""
        if isinstance(device, torch.dtype):
            raise ValueError(f"device: a quantised weight has no dtype to change; got {device}")
        moved = copy.copy(self)
        parts: Any = tuple(None if part is None else part.to(device) for part in self._arguments)
        moved._arguments = parts
        return moved

    def _part(self: _Weight, arguments: RawWeight) -> _Weight:
        """A weight of this kind, from slices or stacks of checked tensors, unchecked."""
        part, (experts, n, row_bytes) = copy.copy(self), arguments[0].shape
        part._arguments = arguments
        part._shape = torch.Size(
            (experts, n, row_bytes * (2 if arguments[0].dtype in _CODES else 1))
        )
        return part

    def _in_halves(self: _Weight) -> _Weight:
        """Joined gate and up with scales of their own where they can, as `concat_gate_up` gives.

        A model's state then has one form, whether its checkpoint held them joined or apart.
        """
        data, scale, row_scale = self._arguments
        if row_scale is not None and row_scale.shape[1] == 1:
            row_scale = row_scale.repeat(1, 2)
        elif scale is not None and scale.dim() == 4 and self._shape[1] % (2 * FP8_BLOCK) == 0:
            scale = scale.flatten(1, 2).unflatten(1, (2, -1))
        else:
            return self
        halves = self._part((data, scale, row_scale))
        halves._concatenated = True
        return halves

    @property
    def _plain(self) -> tuple[Any, ...]:
        """The raw arguments with E4M3 as bytes, since torch cannot unpickle a float8 tensor."""
        return self._viewed(self._arguments, torch.uint8)

    def _from_plain(self: _Weight, *plain: Tensor | None) -> _Weight:
        return self._part(self._viewed(plain, _E4M3))

    def _viewed(self, parts: Sequence[Any], dtype: torch.dtype) -> Any:
        return tuple(p.view(dtype) if i == self._e4m3_part else p for i, p in enumerate(parts))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_arguments": self._plain}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _arguments=self._viewed(state["_arguments"], _E4M3))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={list(self._shape)}, device='{self.device}')"


class Fp8Weight(QuantizedWeight):
    """E4M3 values, with an FP32 scale for each expert, each row or each 128 x 128 block."""

    _e4m3_part = 0
    _granularity: str

    @property
    def granularity(self) -> str:
        """One of "tensor", "channel" and "block"."""
        return self._granularity

    @classmethod
    def from_checkpoint(
        cls, data: Tensor, scale: Tensor, *, granularity: str | None = None, in_place: bool = False
    ) -> "Fp8Weight":
        """`data` is E4M3 [E, N, K], and `scale` multiplies it.

        `scale` is [E] for "tensor", [E, N] or [E, N, 1] for "channel", and
        [E, ceil(N/128), ceil(K/128)] for "block". None reads the granularity from that shape.
        A "tensor" scale [E, 2] has gate's, for the first half of the rows, and then up's.
        """
        _check("data", data, (_E4M3,))
        _check("scale", scale, _FLOATS, like=data)
        experts, n, k = data.shape
        shapes: dict[str, list[tuple[int, ...]]] = {
            "tensor": [(experts,)],
            "channel": [(experts, n), (experts, n, 1)],
            "block": [(experts, -(-n // FP8_BLOCK), -(-k // FP8_BLOCK))],
        }
        if n % 2 == 0 and (n != 2 or granularity == "tensor"):
            shapes["tensor"].append((experts, 2))
        if granularity is not None:
            shapes = {granularity: shapes[cls._known(granularity)]}
        fitting = [name for name, forms in shapes.items() if scale.shape in forms]
        if not fitting:
            forms = "; ".join(
                f"{' or '.join(str(list(f)) for f in v)} for {name}" for name, v in shapes.items()
            )
            raise ValueError(f"scale: shape must be {forms}; got {list(scale.shape)}")
        if len(fitting) > 1:
            raise ValueError(
                f"granularity: must be given, "
                f"since scale {list(scale.shape)} fits {' and '.join(fitting)}"
            )

        data = _packed("data", data.detach(), in_place)
        scale = _fp32_scale("scale", scale, in_place)
        if not in_place and has_nan(data):
            raise ValueError("data: every value must be finite; got NaN (the byte 0x7F or 0xFF)")
        if fitting[0] == "block":
            operand = Operand(data, scale[:, None])
        else:
            operand = Operand(data, None, _by_rows(scale))
        if not in_place:
            check_range("scale", operand)
        weight = cls(operand, 1)
        weight._granularity = fitting[0]
        weight._concatenated = fitting[0] == "tensor" and scale.dim() == 2
        return weight

    @classmethod
    def quantize(cls, weight: Tensor, granularity: str = "block") -> "Fp8Weight":
        """Quantises [E, N, K]; a scale is its values' amax / 448, or 1 where they are all zero."""
        _check("weight", weight, _FLOATS)
        experts, n, k = weight.shape
        down, across = {
            "tensor": (max(n, 1), max(k, 1)),
            "channel": (1, max(k, 1)),
            "block": (FP8_BLOCK, FP8_BLOCK),
        }[cls._known(granularity)]
        grid = (
            (-(-n // down), -(-k // across))
            if granularity == "block"
            else (n if granularity == "channel" else 1, 1)
        )
        data = torch.empty(weight.shape, dtype=_E4M3, device=weight.device)
        scale = torch.ones((experts, *grid), dtype=torch.float32, device=weight.device)
        for expert in range(experts if n and k else 0):
            padded = F.pad(weight[expert].detach().float(), (0, -k % across, 0, -n % down))
            blocks = padded.reshape(grid[0], down, grid[1], across)
            # In double precision, so that every device rounds this quotient alike.
            found = (_finite_magnitudes(blocks).amax((1, 3)).double() / nvfp4.LARGEST_E4M3).float()
            scale[expert] = torch.where(found > 0, found, 1.0)
            scaled = (blocks / scale[expert][:, None, :, None]).reshape(padded.shape)[:n, :k]
            data[expert] = scaled.clamp(-nvfp4.LARGEST_E4M3, nvfp4.LARGEST_E4M3).to(_E4M3)
        return cls.from_checkpoint(
            data, scale.view(experts) if granularity == "tensor" else scale, granularity=granularity
        )

    @staticmethod
    def _known(granularity: str) -> str:
        if granularity not in ("tensor", "channel", "block"):
            raise ValueError(
                f'granularity: must be "tensor", "channel" or "block"; got {granularity!r}'
            )
        return granularity


class Nvfp4Weight(QuantizedWeight):
    """E2M1 codes, with an E4M3 scale for each 16 values and an FP32 scale for each expert."""

    _e4m3_part = 1

    @classmethod
    def from_checkpoint(
        cls, data: Tensor, scale: Tensor, global_scale: Tensor, *, in_place: bool = False
    ) -> "Nvfp4Weight":
        """Codes [E, N, K/2], row-major scales [E, N, K/16] and global scales [E]. Both multiply.

        Global scales [E, 2] have gate's, for the first half of the rows, and then up's.
        """
        data, scale = _fp4_tensors(
            data, scale, _E4M3, nvfp4.BLOCK, nvfp4.LARGEST_E4M3_BYTE, in_place
        )
        _check("global_scale", global_scale, _FLOATS, like=data)
        experts, n, _ = data.shape
        halves = global_scale.shape == (experts, 2) and n % 2 == 0
        if global_scale.shape != (experts,) and not halves:
            raise ValueError(
                f"global_scale: shape must be [E] = [{experts}], or [E, 2] for the two halves of "
                f"an even N; got {list(global_scale.shape)} for N = {n}"
            )
        factors = _by_rows(_fp32_scale("global_scale", global_scale, in_place))
        operand = Operand(data, scale.view(_E4M3), factors)
        if not in_place:
            check_range("global_scale", operand)
        weight = cls(operand, 2)
        weight._concatenated = halves
        return weight

    @classmethod
    def quantize(cls, weight: Tensor) -> "Nvfp4Weight":
        """Quantises [E, N, K], each expert as `quantize_nvfp4` does."""
        _check("weight", weight, _FLOATS)
        _, n, k = weight.shape
        _check_blocks("weight", k, nvfp4.BLOCK)
        for expert in weight:
            _finite_magnitudes(expert.detach())
        data, swizzled, global_scale = quantize_nvfp4(weight)
        return cls.from_checkpoint(data, nvfp4.unswizzle(swizzled, n, k), global_scale)


class Mxfp4Weight(QuantizedWeight):
    """E2M1 codes, with a power of two for each 32 values."""

    @classmethod
    def from_checkpoint(
        cls, data: Tensor, scale: Tensor, *, in_place: bool = False
    ) -> "Mxfp4Weight":
        """Codes [E, N, K/2] and E8M0 bytes [E, N, K/32]; a value is code * 2^(byte - 127)."""
        operand = Operand(
            *_fp4_tensors(data, scale, torch.float8_e8m0fnu, MX_BLOCK, 0xFE, in_place)
        )
        if not in_place:
            check_range("scale", operand)
        return cls(operand, 2)

    @classmethod
    def quantize(cls, weight: Tensor) -> "Mxfp4Weight":
        """Quantises [E, N, K]; a scale is the least power of two that is at least amax / 6."""
        _check("weight", weight, _FLOATS)
        experts, n, k = weight.shape
        _check_blocks("weight", k, MX_BLOCK)
        data = weight.new_empty((experts, n, k // 2), dtype=torch.uint8)
        scale = weight.new_empty((experts, n, k // MX_BLOCK), dtype=torch.uint8)
        for expert in range(experts):
            blocks = weight[expert].detach().float().reshape(n, k // MX_BLOCK, MX_BLOCK)
            # 6 is 1.5 * 2^2, so a mantissa above 1.5 must carry into the exponent.
            bits = _finite_magnitudes(blocks).amax(-1).view(torch.int32)
            exponent = ((bits + 0x3FFFFF >> 23) - 2).clamp_min(1)
            scale[expert] = exponent
            data[expert] = nvfp4.encode_codes(
                (blocks / (exponent << 23).view(torch.float32)[..., None]).flatten(1)
            )
        return cls.from_checkpoint(data, scale)


Weight = Tensor | QuantizedWeight


def operand_of(name: str, weight: Weight) -> RawWeight:
    if isinstance(weight, QuantizedWeight):
        return weight._arguments
    if not isinstance(weight, Tensor):
        raise ValueError(
            f"{name}: must be a tensor or a quantised weight; got {type(weight).__name__}"
        )
    return weight, None, None


def concat_gate_up(gate: Any, up: Any) -> Any:
    """Joins two weights [E, I, H] of one kind into `w13` [E, 2I, H]. Each half keeps its scales."""

    def described(weight: Weight) -> str:
        kind = weight.dtype if isinstance(weight, Tensor) else getattr(weight, "granularity", "")
        name = "Tensor" if isinstance(weight, Tensor) else type(weight).__name__
        return f"{name}({kind}) {list(weight.shape)} on {weight.device}"

    for name, weight in (("gate", gate), ("up", up)):
        if operand_of(name, weight)[0].dim() != 3:
            raise ValueError(f"{name}: shape must be [E, I, H]; got {list(weight.shape)}")
        if getattr(weight, "_concatenated", False):
            raise ValueError(f"{name}: must be one projection; got joined gate and up")
    if described(gate) != described(up):
        raise ValueError(f"up: must be like gate, {described(gate)}; got {described(up)}")
    if isinstance(gate, Tensor):
        return torch.cat([gate, up], 1)

    def joined(first: Tensor | None, second: Tensor) -> Any:
        if first is None:
            return None
        return torch.cat([first.view(torch.uint8), second.view(torch.uint8)], 1).view(first.dtype)

    experts, n, k = gate.shape
    both = copy.copy(gate)
    both._arguments = tuple(map(joined, gate._arguments, up._arguments))
    both._shape, both._concatenated = torch.Size((experts, 2 * n, k)), True
    return both
