"""What every format of quantised weights does, and what each must say about itself."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from .slicing import covering_blocks, take

# (data, scale, row scale), as the raw ops take a weight; see docs/reference/weights.md. A row
# scale is FP32 [E, parts], and each of its values multiplies an equal share of the rows.
RawWeight = tuple[Tensor, Tensor | None, Tensor | None]
_Weight = TypeVar("_Weight", bound="QuantizedWeight")
# No code, times a block scale if it has one, leaves FP32's range under a scale between these.
_MIN_SAFE_SCALE, _MAX_SAFE_SCALE = 2.0**-126, 2.0**115


class QuantizedWeight:
    """What the formats share. Make one with a subclass's `from_checkpoint` or `quantize`.

    `from_checkpoint(..., in_place=True)` is for tensors that their owner fills or overwrites later:
    it checks no value, and refuses a tensor that it would have to copy.
    """

    # A format sets these, and implements the methods that raise NotImplementedError.
    _name: ClassVar[str]
    _values_per_byte: ClassVar[int]
    _max_code: ClassVar[float]
    _block_k: int  # the values of a row in one scale group of `scale`
    _block_rows = 1
    _e4m3_part: ClassVar[int | None] = None  # which of the raw arguments is E4M3
    _fp8_activations: ClassVar[bool] = False  # whether `quantize_activations` applies

    def __init__(self, _arguments: RawWeight) -> None:
        self._hold(_arguments)
        self._concatenated = False

    def _hold(self, arguments: RawWeight) -> None:
        experts, n, words = arguments[0].shape
        row_bytes = words * arguments[0].element_size()
        self._arguments = arguments
        self._shape = torch.Size((experts, n, row_bytes * self._values_per_byte))

    @staticmethod
    def _matches(weight: RawWeight) -> bool:
        """Whether the dtypes of a raw op's arguments are this format's."""
        raise NotImplementedError

    @staticmethod
    def _dequantize_blocks(data: Tensor, scale: Any) -> Tensor:
        """One expert's codes times its `scale`, as FP32 [N, K]."""
        raise NotImplementedError

    def _code_amax(self, data: Tensor, scale: Any) -> Tensor:
        """One expert's largest code under each value of `scale`, or in each row if that is None."""
        raise NotImplementedError

    @staticmethod
    def _scale_values(scale: Tensor) -> Tensor:
        return scale.float()

    @property
    def _scheme(self) -> str:
        """The format's name, or that of its variant if it has several."""
        return self._name

    @property
    def _variant(self) -> str:
        """What two weights of this format must share to be joined."""
        return ""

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
            values[expert] = self._dequantize_expert(self._arguments, expert)
        return values

    @classmethod
    def _dequantize_expert(cls, weight: RawWeight, expert: int) -> Tensor:
        data, scale, row_scale = _expert_of(weight, expert)
        values = cls._dequantize_blocks(data, scale)
        if row_scale is None or len(values) == 0:
            return values
        return values * row_scale.repeat_interleave(len(values) // len(row_scale))[:, None]

    def to(self: _Weight, device: torch.device | str | int) -> _Weight:
        """The same weight on `device`."""
        if isinstance(device, torch.dtype):
            raise ValueError(f"device: a quantised weight has no dtype to change; got {device}")
        parts: Any = tuple(None if part is None else part.to(device) for part in self._arguments)
        return self._part(parts)

    def _check_range(self, name: str) -> None:
        """Refuses a scale, called `name`, under which values become infinite or all zero in FP32.

        Codes are read only for an expert whose outermost scale is extreme.
        """
        data, scale, row_scale = self._arguments
        outer = scale if row_scale is None else row_scale
        if outer is None or data.is_meta or not data.numel():
            return
        magnitudes = (outer.abs() if outer.is_floating_point() else outer).flatten(1)
        low, high = map(self._scale_values, (magnitudes.amin(1), magnitudes.amax(1)))
        extreme = (low < _MIN_SAFE_SCALE) | (high > _MAX_SAFE_SCALE)
        for expert in extreme.nonzero().flatten().tolist():
            amax = self._amax_under_outer_scale(expert)
            values = amax * self._scale_values(outer[expert])
            for outcome, faulty in (
                ("infinity", values.isinf()),
                ("zeros", (values == 0) & (amax != 0)),
            ):
                if faulty.any():
                    got = outer[expert][faulty][0].item()
                    raise ValueError(
                        f"{name}: must not turn non-zero codes into {outcome}; got "
                        f"{got if outer.is_floating_point() else f'the byte {got}'}"
                        f"{f' in expert {expert}' if len(outer) > 1 else ''}"
                    )

    def _amax_under_outer_scale(self, expert: int) -> Tensor:
        data, scale, row_scale = _expert_of(self._arguments, expert)
        amax = self._code_amax(data, scale)
        if row_scale is None:
            return amax
        amax = amax if scale is None else amax * self._scale_values(scale)
        return amax.view(len(row_scale), -1).amax(1)

    def _part(self: _Weight, arguments: RawWeight) -> _Weight:
        """A weight of this kind, from slices or stacks of checked tensors, unchecked."""
        part = copy.copy(self)
        part._hold(arguments)
        return part

    def _take_experts(self: _Weight, experts: Sequence[range]) -> _Weight:
        parts: Any = tuple(None if t is None else take(t, 0, *experts) for t in self._arguments)
        return self._part(parts)

    def _take_rows(self: _Weight, rows: Sequence[range]) -> _Weight:
        """Each range starts at a multiple of `_block_rows`."""
        data, scale, row_scale = self._arguments
        if scale is not None:
            scale = self._take_scale_rows(scale, rows)
        if row_scale is not None:
            by_row = row_scale.shape[1] == data.shape[1]
            row_scale = take(row_scale, 1, *rows) if by_row else row_scale.clone()
        return self._part((take(data, 1, *rows), scale, row_scale))

    def _take_scale_rows(self, scale: Tensor, rows: Sequence[range]) -> Tensor:
        return take(scale, 1, *rows)

    def _take_columns(self: _Weight, columns: range) -> _Weight:
        """The range starts on the edge of a byte and of a scale group."""
        data, scale, row_scale = self._arguments
        data = take(data, 2, covering_blocks(columns, self._values_per_byte))
        if scale is not None:
            scale = take(scale, scale.dim() - 1, covering_blocks(columns, self._block_k))
        return self._part((data, scale, None if row_scale is None else row_scale.clone()))

    def _as_halves(self: _Weight, arguments: RawWeight) -> _Weight:
        """A `_part` that has gate's rows and then up's, each with scales of their own."""
        halves = self._part(arguments)
        halves._concatenated = True
        return halves

    def _concat(self: _Weight, up: _Weight) -> _Weight:
        def joined(first: Any, second: Any) -> Any:
            if first is None:
                return None
            if first.element_size() > 1:
                return torch.cat([first, second], 1)
            as_bytes = [first.view(torch.uint8), second.view(torch.uint8)]
            return torch.cat(as_bytes, 1).view(first.dtype)

        return self._as_halves(tuple(map(joined, self._arguments, up._arguments)))

    def _in_halves(self: _Weight) -> _Weight:
        """Joined gate and up with scales of their own where they can, as `concat_gate_up` gives.

        A model's state then has one form, whether its checkpoint held them joined or apart.
        """
        data, scale, row_scale = self._arguments
        if row_scale is None or row_scale.shape[1] != 1:
            return self
        return self._as_halves((data, scale, row_scale.repeat(1, 2)))

    def _with_scale_per_row(self: _Weight, row_scale: Tensor | None) -> _Weight:
        """With `row_scale` [E, N] in place of its own, so that rows may lie in any order."""
        result = self._part((*self._arguments[:2], row_scale))
        result._concatenated = False
        return result

    @property
    def _plain(self) -> tuple[Any, ...]:
        """The raw arguments with E4M3 as bytes, since torch cannot unpickle a float8 tensor."""
        return self._viewed(self._arguments, torch.uint8)

    def _from_plain(self: _Weight, *plain: Tensor | None) -> _Weight:
        return self._part(self._viewed(plain, torch.float8_e4m3fn))

    def _viewed(self, parts: Sequence[Any], dtype: torch.dtype) -> Any:
        return tuple(p.view(dtype) if i == self._e4m3_part else p for i, p in enumerate(parts))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_arguments": self._plain}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _arguments=self._viewed(state["_arguments"], torch.float8_e4m3fn))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={list(self._shape)}, device='{self.device}')"


def _expert_of(weight: RawWeight, expert: int) -> Any:
    return [None if part is None else part[expert] for part in weight]


Weight = Tensor | QuantizedWeight


def operand_of(name: str, weight: Weight) -> RawWeight:
    if isinstance(weight, Tensor):
        return weight, None, None
    if isinstance(weight, QuantizedWeight):
        return weight._arguments
    raise ValueError(f"{name}: must be a tensor or a quantised weight; got {type(weight).__name__}")


def concat_gate_up(gate: Any, up: Any) -> Any:
    """Joins two weights [E, I, H] of one kind into `w13` [E, 2I, H]. Each half keeps its scales."""

    def described(weight: Weight) -> str:
        kind = weight.dtype if isinstance(weight, Tensor) else weight._variant
        name = "Tensor" if isinstance(weight, Tensor) else type(weight).__name__
        return f"{name}({kind}) {list(weight.shape)} on {weight.device}"

    for name, weight in (("gate", gate), ("up", up)):
        if operand_of(name, weight)[0].dim() != 3:
            raise ValueError(f"{name}: shape must be [E, I, H]; got {list(weight.shape)}")
        if getattr(weight, "_concatenated", False):
            raise ValueError(f"{name}: must be one projection; got joined gate and up")
    if described(gate) != described(up):
        raise ValueError(f"up: must be like gate, {described(gate)}; got {described(up)}")
    return torch.cat([gate, up], 1) if isinstance(gate, Tensor) else gate._concat(up)
